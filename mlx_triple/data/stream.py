"""A corpus as one long run of tokens, and its division into training and validation parts."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..errors import UserError

# A hold-out from long documents is made of blocks of about this many tokens.
BLOCK_TOKENS = 4096
SHORTEST_DIVISIBLE = 16


def unpack(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ids (int32) and whether each is scored. A token that is only context is stored as `~id`."""
    scored = codes >= 0
    return np.where(scored, codes, ~codes).astype(np.int32, copy=False), scored


@dataclass(frozen=True, eq=False)
class TokenStream:
    """Segments of a token array, read as if they were laid end to end."""

    codes: np.ndarray  # (N,) signed, usually memory-mapped: see `unpack`
    spans: np.ndarray  # (segments, 2): start and stop in `codes`
    pad_id: int = 0
    pack: bool = True  # False: each segment is a document, and a sample of its own
    byte_lengths: np.ndarray | None = None  # (vocabulary,) float: bytes of text that each id stands for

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


def hold_out(
    stream: TokenStream, bounds: np.ndarray, fraction: float, whole_documents: bool = False
) -> tuple[TokenStream, TokenStream]:
    """Disjoint training and validation streams, the second spread evenly over the corpus.

    `bounds` (documents + 1,) are the documents' limits. Every n-th document is held out where that gives
    about the right share, or where `whole_documents` asks for it; otherwise blocks of tokens are.
    """
    documents = len(bounds) - 1
    # The small terms keep 20 * 0.05 and its like on the right side of a whole number.
    ranks = np.arange(1, max(int(documents * fraction + 1e-6), 1) + 1)
    chosen = np.minimum(np.ceil(ranks / fraction - 1e-6).astype(np.int64), documents) - 1
    held = np.stack([bounds[chosen], bounds[chosen + 1]], axis=1)
    if not stream.pack:
        if documents < 2:
            raise UserError("--no-pack needs at least two rows, but the data is a single document")
        return replace(stream, spans=np.delete(stream.spans, chosen, axis=0)), replace(stream, spans=held)

    share = np.diff(held).sum() / len(stream)
    representative = len(held) >= 4 and fraction / 2 <= share <= fraction * 2
    if not (representative or (whole_documents and documents > 1)):
        held = _blocks(len(stream), fraction)
    rest = np.concatenate([[0], held.ravel(), [len(stream)]]).reshape(-1, 2)
    return replace(stream, spans=rest[rest[:, 0] < rest[:, 1]]), replace(stream, spans=held)


def _blocks(length: int, fraction: float) -> np.ndarray:
    """(blocks, 2): the end of each of several equal parts of the corpus."""
    if length < SHORTEST_DIVISIBLE:
        raise UserError(
            f"the data is only {length} tokens long, too short to hold out a part for validation; "
            "give more text, or --val-data"
        )
    held = max(round(length * fraction), SHORTEST_DIVISIBLE // 4)
    count = max(held // BLOCK_TOKENS, min(held // 128, 8), 1)
    stops = np.arange(1, count + 1) * length // count
    return np.stack([stops - held // count, stops], axis=1)
