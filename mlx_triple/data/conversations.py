"""Chats as rows of a batch, each from its beginning, so that a reply is never scored without its prompt."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from ..errors import UserError
from . import ranges
from .batches import padded_width
from .store import Store
from .stream import Documents, TokenStream

if TYPE_CHECKING:
    from ..models.config import ModelConfig

logger = logging.getLogger(__name__)


def longest_chat(model: "ModelConfig") -> int:
    """The most tokens of a chat that a model gets unless --seq-len says otherwise."""
    return min(2048 if model.attends else 8192, model.max_positions or 8192)


def fitting_length(documents: Documents, limit: int) -> int:
    """The length that holds the longest chat, or `limit`."""
    return min(int(padded_width(np.diff(documents.bounds)[documents.is_chat].max())), limit)


def _cut_chats(documents: Documents, seq_len: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All the chats, those that `seq_len` cuts off, and those that it cuts off before any reply."""
    chats = ranges.between(documents.bounds)[documents.is_chat]
    long = chats[ranges.lengths(chats) > seq_len + 1]
    scored = [(documents.codes[start : start + seq_len + 1] >= 0).any() for start in long[:, 0].tolist()]
    return chats, long, long[~np.array(scored, bool)]


def is_too_short(documents: Documents, seq_len: int) -> bool:
    """Whether most chats have no reply within `seq_len`."""
    chats, _, empty = _cut_chats(documents, seq_len)
    return 2 * len(empty) > len(chats)


def scorable(documents: Documents, seq_len: int, name: str) -> np.ndarray:
    """All the tokens but those of chats in which no reply begins within `seq_len`."""
    if not documents.is_chat.any():
        return documents.everything
    chats, long, empty = _cut_chats(documents, seq_len)
    usable = ranges.subtract(documents.everything, empty)
    enough = f"--seq-len {ranges.lengths(chats).max() - 1} would hold them all"
    if not len(usable):
        raise UserError(
            f"there is nothing to score in the {name}: no reply begins within --seq-len {seq_len}; {enough}"
        )
    if len(long):
        logger.info(
            f"{len(long):,} of the {len(chats):,} chats in the {name} are cut off at {seq_len:,} tokens, "
            f"{len(empty):,} of them before any reply, and those are left out; {enough}."
        )
    return usable


def as_stream(store: Store, part: np.ndarray, seq_len: int, pack: bool) -> TokenStream:
    """`part` for batching. Among chats, a text to `pack` becomes as many rows as it fills."""
    if pack and not store.chats:
        return store.stream(part)
    documents = store.documents
    rows = ranges.cut(part, documents.bounds)
    if pack:
        long = ~documents.is_chat[documents.holding(rows[:, 0])] & (ranges.lengths(rows) > seq_len + 1)
        # Each row begins with the last target of the one before it.
        starts = [np.arange(start, stop - 1, seq_len) for start, stop in rows[long]]
        windows = [
            np.stack([s, np.append(s[1:] + 1, stop)], 1)
            for s, stop in zip(starts, rows[long, 1], strict=True)
        ]
        rows = np.concatenate([rows[~long], *windows])
        rows = rows[rows[:, 0].argsort()]
    return store.stream(rows[ranges.lengths(rows) > 1], pack=False, chats=store.chats > 0)
