"""Which files a run trains and validates on, and finding them again."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .config import DataConfig
from .fingerprints import changes, fingerprint, recognise
from .sources import Source, find_sources

logger = logging.getLogger(__name__)


class Files(NamedTuple):
    train: list[Source]
    val: list[Source]


def sources_of(entries: Sequence[str], config: DataConfig, scoring: bool = False) -> dict[str, list[Source]]:
    """`find_sources`, reading as `config` does."""
    return find_sources(
        entries, config.encoding, scoring=scoring, text_field=config.text_field, version=config.version
    )


def find_files(config: DataConfig) -> Files:
    named_val = sources_of(config.val_data, config, scoring=True)["valid"] if config.val_data else []
    found = sources_of(config.data, config)
    val = named_val or found["valid"]
    # A validation file may lie in the training folder.
    held = {source.path.resolve() for source in val}
    return Files(
        [source for source in found["train"] if source.path.resolve() not in held] or found["train"], val
    )


def find_again(config: DataConfig, saved: Mapping[str, str]) -> Files:
    """The files with the `saved` fingerprints, in that order. New ones are left out, and changes refused."""
    train, val = find_files(config)
    found = {source.name for source in train + val}
    for name in saved.keys() - found:
        # A new file named like a split hides the others in its folder.
        for entries, sources in ((config.val_data, val), (config.data, train)):
            if any(Path(name).is_relative_to(entry) for entry in entries) and Path(name).is_file():
                sources += sources_of([name], config)["train"]
                break
    sources = list({source.name: source for source in train + val}.values())
    known = list(recognise(saved, sources).values())
    if len(known) < len(saved):
        check_unchanged(saved, fingerprint(sources))
    if new := sorted(found - {source.name for source in known}):
        logger.info(
            "The run goes on with the files that it began with, and leaves out %s%s. "
            "--init-from starts a run that reads new files too.",
            ", ".join(new[:5]),
            f" and {len(new) - 5:,} more" if new[5:] else "",
        )
    roles = ({source.name for source in role} for role in (train, val))
    files = Files(*([source for source in known if source.name in role] for role in roles))
    if not files.train:
        raise divided_otherwise()
    return files


def check_unchanged(saved: Mapping[str, str], now: Mapping[str, str]) -> None:
    if changed := changes(saved, now):
        raise UserError(
            f"the data is not what this run was trained on: {changed}. "
            "Put it back, or start a new run from these weights with --init-from."
        )


def divided_otherwise() -> UserError:
    return UserError("the files are this run's, but --data and --val-data divide them in another way")
