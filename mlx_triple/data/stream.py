"""A corpus as one long run of tokens."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import UserError

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

SHORTEST_DIVISIBLE = 16


def unpack(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ids (int32) and whether each is scored. A token that is only context is stored as `~id`."""
    scored = codes >= 0
    return np.where(scored, codes, ~codes).astype(np.int32, copy=False), scored


class Documents(NamedTuple):
    codes: np.ndarray  # (N,): see `unpack`
    bounds: np.ndarray  # (documents + 1,): where each begins, then N
    is_chat: np.ndarray  # (documents,) bool
    tokenizer: "Tokenizer"

    @property
    def everything(self) -> np.ndarray:
        return np.array([[0, len(self.codes)]])

    def holding(self, positions: np.ndarray) -> np.ndarray:
        """The number of the document that each position lies in."""
        return self.bounds.searchsorted(positions, side="right") - 1


@dataclass(frozen=True, eq=False)
class TokenStream:
    """Segments of a token array, read as if they were laid end to end."""

    codes: np.ndarray  # (N,) signed, usually memory-mapped: see `unpack`
    spans: np.ndarray  # (segments, 2): start and stop in `codes`
    pad_id: int = 0
    pack: bool = True  # False: each segment is a document, and a sample of its own
    byte_lengths: np.ndarray | None = None  # (vocabulary,) float: bytes of text that each id stands for
    chats: bool = False  # unpacked, and batched by length, so that short rows are not padded to the longest
    bounds: np.ndarray | None = None  # (documents + 1,): where each begins in `codes`, then N

    @classmethod
    def from_tokens(cls, tokens: np.ndarray, byte_lengths: np.ndarray | None = None) -> "TokenStream":
        codes = np.asarray(tokens, dtype=np.int32)
        return cls(codes, np.array([[0, len(codes)]]), byte_lengths=byte_lengths)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(segments + 1,): where each segment begins in the stream, then the stream's length."""
        return np.concatenate([[0], np.cumsum(self.spans[:, 1] - self.spans[:, 0])])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def head(self, tokens: int) -> "TokenStream":
        """The stream's first `tokens`, or all of it."""
        spans = self.spans[: self.offsets[:-1].searchsorted(tokens)].copy()
        spans[-1:, 1] -= max(self.offsets[len(spans)] - tokens, 0)
        return replace(self, spans=spans)

    def segments(self) -> list[np.ndarray]:
        """The ids of each stretch of contiguous text, in memory."""
        return [unpack(self.codes[start:stop])[0] for start, stop in self.spans]

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids at positions `start` to `stop` (at most the end), and whether each is scored."""
        codes = np.empty(max(min(stop, len(self)) - start, 0), np.int32)
        self.copy(start, codes)
        return unpack(codes)

    def copy(self, start: int, out: np.ndarray) -> None:
        """Write the codes from position `start` into `out`, until it is full or the stream ends."""
        segment = int(self.offsets.searchsorted(start, side="right")) - 1
        done = 0
        while done < len(out) and segment < len(self.spans):
            first, stop = self.spans[segment].tolist()
            skipped = start + done - int(self.offsets[segment])
            part = self.codes[first + skipped : stop][: len(out) - done]
            out[done : done + len(part)] = part
            if not skipped and part[0] >= 0:
                out[done] = ~part[0]  # what precedes a segment in the stream says nothing about it
            done += len(part)
            segment += 1


def check_divisible(tokens: int, documents: int, pack: bool) -> None:
    if not pack and documents < 2:
        raise UserError("--no-pack needs at least two rows, but the data is a single document")
    if pack and tokens < SHORTEST_DIVISIBLE:
        raise UserError(
            f"the data is only {tokens} tokens long, too short to hold out a part for validation; "
            "give more text, or --val-data"
        )
