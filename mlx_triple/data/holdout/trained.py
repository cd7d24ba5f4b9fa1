"""What a run's weights were trained on. Format 2 records it; for format 1 it is worked out from the data."""

import hashlib
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import UserError
from ...support import storage
from .. import ranges
from ..cache import cache_folder, mapped
from ..config import DataConfig
from ..fingerprints import recognise
from ..readers import Progress
from ..run_files import find_files, sources_of
from ..sources import Source
from ..store import open_store
from ..tokenizer import Tokenizer
from .format1 import first_split
from .passages import NO_RECORD, held_out_record, make_record, merge_records
from .saved import Split, read_split_and_record

logger = logging.getLogger(__name__)

SETTINGS = "settings.json"
# A file that has grown is searched for its old end at every byte up to here, and then at line ends.
_BYTEWISE = 1 << 21


class Trained(NamedTuple):
    record: np.ndarray
    split: Split | None = None


def settings_folder(run: Path) -> Path | None:
    """The folder that holds a model's training settings: its own, or for `best` the one above it."""
    places = [run, run.resolve().parent] if run.resolve().name == "best" else [run]
    return next((place for place in places if (place / SETTINGS).is_file()), None)


def saved_settings(run: Path) -> dict[str, Any]:
    folder = settings_folder(run)
    return storage.read_json(folder / SETTINGS) if folder else {}


def trained_on(
    run: Path, tokenizer: Tokenizer, at_hand: Sequence[Source], progress: Progress | None = None
) -> Trained:
    """The record of `run` and of the runs that it started from.

    A format-1 run's files are looked for where they were, and among those `at_hand`.
    """
    records: list[np.ndarray] = []
    seen = set()
    while (folder := settings_folder(run)) and folder.resolve() not in seen:
        seen.add(folder.resolve())
        if split := read_split_and_record(folder):
            return Trained(merge_records(split.record, *records)) if records else Trained(split.record, split)
        settings = saved_settings(folder)
        try:
            config, parent = DataConfig(**{"version": 1} | settings["data"]), settings["options"]["init_from"]
        except (KeyError, TypeError) as error:
            raise UserError(f"{folder / SETTINGS} is damaged: {error}") from None
        records.append(_rebuilt_record(folder, config, tokenizer, at_hand, progress))
        if not parent:
            break
        run = Path(parent)
    else:
        logger.info("%s does not say what it was trained on, so repeats of that text cannot be found.", run)
    return Trained(merge_records(*records))


def _rebuilt_record(
    folder: Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    at_hand: Sequence[Source],
    progress: Progress | None,
) -> np.ndarray:
    """Exact if the files are found as they were. Otherwise all that is left of them counts as trained on."""
    logger.info("Reading the data of %s, to find what it was trained on.", folder)
    notes: dict[str, Any] = {}
    for path in sorted(folder.glob("optimizer-*.safetensors"))[-1:]:
        with suppress(UserError):
            notes = storage.read_arrays(path)[1]
    train: list[Source] = []
    val: list[Source] = []
    with suppress(UserError):
        train, val = find_files(config)
    saved = notes.get("fingerprints") or {source.name: "" for source in train + val}
    held = {source.name for source in val} - {source.name for source in train}
    held |= {name for name in saved if any(Path(name).is_relative_to(entry) for entry in config.val_data)}
    saved = {name: digest for name, digest in saved.items() if name not in held} or saved

    candidates = {source.name: source for source in train + val}
    for name in [*saved, *(str(source.path) for source in at_hand)]:
        if name not in candidates and Path(name).is_file():
            with suppress(UserError):
                candidates[name] = sources_of([name], config)["train"][0]
    found = recognise(saved, list(candidates.values()))
    by_stem = {Path(name).name: source for name, source in reversed(candidates.items())}
    exact = True
    for name in saved.keys() - found.keys():
        source = candidates.get(name) or by_stem.get(Path(name).name)
        earlier = source and _before_growth(source, saved[name])
        exact &= bool(earlier)
        if source := earlier or candidates.get(name):
            found[name] = source
    if not exact or not saved:
        logger.info(
            "%s keeps no record of its training text, and its files have changed or gone. All that is now "
            "in their place counts as trained on; repeats of the rest cannot be found.",
            folder,
        )
    if not found:
        return NO_RECORD
    store = open_store(
        [found[name] for name in saved if name in found], tokenizer, config.replies_only, progress
    )
    part = store.documents.everything
    if exact and ranges.total(part) != notes.get("train_tokens"):
        with suppress(UserError):
            spans, _ = first_split(store.documents.bounds, config.val_fraction, config.pack, store.chats > 0)
            if ranges.total(spans) == notes.get("train_tokens") and config.version == 1:
                part = ranges.union(spans)
    held_out = held_out_record(store.documents, ranges.subtract(store.documents.everything, part))
    return merge_records(make_record(store.documents, part), held_out)


def _before_growth(source: Source, digest: str) -> Source | None:
    """A copy of the beginning of `source` that has this SHA-256, if there is one."""
    with source.path.open("rb") as file:
        content = mapped(file, np.dtype(np.uint8)).data
    running, done, wanted = hashlib.sha256(), 0, bytes.fromhex(digest)
    for end in _possible_ends(content) if digest else ():
        running.update(content[done:end])
        done = end
        if running.digest() == wanted:
            path = cache_folder("earlier") / f"{digest}{''.join(source.path.suffixes)}"
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as copy:
                copy.write(content[:end])
            return source._replace(path=Path(copy.name).replace(path))
    return None


def _possible_ends(content: memoryview) -> Iterator[int]:
    yield from range(1, min(len(content), _BYTEWISE))
    for newline in re.compile(rb"\r?\n").finditer(content, _BYTEWISE):
        yield from newline.span()
