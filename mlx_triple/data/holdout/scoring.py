"""What `eval` scores: the part of some data that a run was not trained on."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import UserError
from .. import ranges
from ..config import DataConfig
from ..conversations import as_stream, fitting_length, scorable
from ..corpus import percent
from ..readers import Progress, Reader
from ..run_files import sources_of
from ..sources import Source
from ..store import Store, open_store
from ..stream import TokenStream
from ..tokenizer import Tokenizer
from .choice import without_matches
from .trained import saved_settings, trained_on

logger = logging.getLogger(__name__)


class Unseen(NamedTuple):
    store: Store
    part: np.ndarray  # ranges of the store's tokens
    is_run_split: bool  # the data is the run's own, and `part` is what it validated on

    @property
    def left_out(self) -> int:
        return len(self.store.documents.codes) - ranges.total(self.part)

    def packed(self) -> TokenStream:
        return self.store.stream(self.part)

    def chat_length(self, limit: int) -> int:
        return fitting_length(self.store.documents, limit)

    def rows(self, seq_len: int) -> TokenStream:
        """A row for each chat, from its beginning."""
        part = ranges.intersect(self.part, scorable(self.store.documents, seq_len, "data"))
        return as_stream(self.store, part, seq_len, pack=True)


def reading_of(
    run: Path, version: int, data: list[str], encoding: str, text_field: str | None, mask_prompt: bool | None
) -> DataConfig:
    """How to read `data` for a run of this format version, whose figures must not move with later ones."""
    trained = saved_settings(run).get("data", {})
    if trained.get("version", version) == 1 and not text_field:
        return DataConfig(data, encoding=encoding, mask_prompt=bool(mask_prompt), version=1)
    mask_prompt = trained.get("mask_prompt") if mask_prompt is None else mask_prompt
    return DataConfig(data, encoding=encoding, text_field=text_field, mask_prompt=mask_prompt)


def load_unseen(
    run: Path,
    config: DataConfig,
    tokenizer: Tokenizer,
    everything: bool = False,
    progress: Progress | None = None,
) -> Unseen:
    """`config.data` less what `run` was trained on, unless `everything` is asked for."""
    found = sources_of(config.data, config) if everything else {"train": [], "valid": []}
    held = found["valid"] or sources_of(config.data, config, scoring=True)["valid"]
    sources = list(dict.fromkeys(found["train"] + held))
    if not config.text_field and (field := saved_settings(run).get("data", {}).get("text_field")):
        sources = [_with_field_if_present(source, field) for source in sources]
    store = open_store(sources, tokenizer, config.replies_only, progress)
    part = store.documents.everything
    if everything:
        return Unseen(store, part, False)

    record, split = trained_on(run, tokenizer, sources, progress)
    if split and split.data == store.identity and not split.val_files:
        unseen = Unseen(store, split.val, True)
    else:
        unseen = Unseen(store, without_matches(store.documents, part, record), False)
    if not len(unseen.part):
        raise UserError(
            f"{run} was trained on all of this data, so none is held out; --all scores it even so"
        )
    if unseen.left_out:
        logger.warning(
            f"The run was trained on {percent(unseen.left_out / ranges.total(part))} of this data, so "
            "only the held-out part is scored. --all scores the rest too."
        )
    return unseen


def _with_field_if_present(source: Source, field: str) -> Source:
    """Rows that were trained on as a text would pass for new ones if they were now read as chats."""
    as_trained = source._replace(text_field=field)
    try:
        next(iter(Reader([as_trained])), None)
    except UserError:
        return source
    return as_trained
