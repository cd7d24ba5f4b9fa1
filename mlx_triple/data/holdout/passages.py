"""Finding the passages that one text shares with another, of which only hashes are kept.

A *record* of some text has an entry for each block of `BLOCK` bytes in it. Hashing another text at every
byte then finds any shared passage that holds a whole block, as each of 2 * BLOCK - 1 bytes must. Chats,
and documents shorter than a block, are hashed whole. An entry is 64 bits: the hash, then how far the recorded
text reaches on either side of the block, up to the next block, so that a match covers its passage's ends.

A run's record also has entries for its held-out text, whose hashes are changed by `_HELD_OUT`.
Runs keep their records, so the hashes and the entries are part of the run format.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import ranges
from ..cache import advise, blocks, cache_folder, mapped
from ..stream import Documents
from ..tokenizer import Tokenizer

if TYPE_CHECKING:
    import pyarrow

BLOCK = 96
PASSAGE = 2 * BLOCK
ENTRY = np.dtype("<u8")
NO_RECORD = np.empty(0, ENTRY)
WINDOW_BYTES = 1 << 20  # of text in memory at a time, roughly
SORTED_AT_ONCE = 1 << 21

_REACH_BITS = 9
_REACH_MASK = (1 << _REACH_BITS) - 1
_LOW_BITS = np.uint64((1 << 2 * _REACH_BITS) - 1)
_HELD_OUT = np.uint64(0x5555555555500000)
_MIX = np.uint64(0x9E3779B97F4A7C15)


def make_record(documents: Documents, part: np.ndarray, dense: bool = False) -> np.ndarray:
    """The sorted entries of `part`. A `dense` record has one for every byte, so searching it takes few."""
    with tempfile.TemporaryFile(dir=cache_folder("splits")) as file:
        for window in _windows(documents, part):
            file.write(window.blocks(dense).entries.data)
        return _sorted([mapped(file, ENTRY)], unique=False)


def held_out_record(documents: Documents, part: np.ndarray) -> np.ndarray:
    """Entries to merge into a record, which only `find_held_out` finds."""
    return make_record(documents, part) ^ _HELD_OUT


def find_held_out(documents: Documents, part: np.ndarray, record: np.ndarray) -> np.ndarray:
    found = [
        ranges.union(window.matches(record, True, salt=_HELD_OUT)[0]) for window in _windows(documents, part)
    ]
    return ranges.intersect(part, ranges.union(*found))


def merge_records(*records: np.ndarray) -> np.ndarray:
    return _sorted(records, unique=True)


def find(documents: Documents, part: np.ndarray, record: np.ndarray, dense: bool = True) -> np.ndarray:
    """The tokens of `part` that lie in a passage or row of the record. It or the search must be `dense`."""
    windows = _windows(documents, part) if len(record) else ()
    found = [ranges.union(window.matches(record, dense)[0]) for window in windows]
    return ranges.intersect(part, ranges.union(*found))


def count_copies(documents: Documents, part: np.ndarray, record: np.ndarray, reach: bool) -> np.ndarray:
    """For each token of `part`, the recorded blocks that hold it, or that `reach` it: about 1 or 3 a copy."""
    places = ranges.positions(part)
    copies = np.zeros(len(places), np.int64)
    for window in _windows(documents, part):
        spans, counts = window.matches(record, True, reach)
        starts, stops = places.searchsorted(spans).T
        steps = np.bincount(starts, counts, len(places) + 1) - np.bincount(stops, counts, len(places) + 1)
        np.maximum(copies, steps.cumsum()[:-1].astype(np.int64), out=copies)  # windows overlap
    return copies


def _sorted(records: Iterable[np.ndarray], unique: bool) -> np.ndarray:
    """Hashes are spread evenly, so sorting one share of their range at a time bounds the memory."""
    records = list(records)
    bits = (sum(map(len, records)) // SORTED_AT_ONCE).bit_length()
    with tempfile.TemporaryFile(dir=cache_folder("splits")) as file:
        for share in range(1 << bits):
            parts = (block for record in records for block in blocks(record))
            entries = np.concatenate([NO_RECORD, *(part[part >> 1 >> 63 - bits == share] for part in parts)])
            entries.sort()
            if unique:
                entries = np.append(entries[:1], entries[1:][entries[1:] != entries[:-1]])
            file.write(entries.data)
        return mapped(file, ENTRY)


@lru_cache(maxsize=2)
def _spellings(tokenizer: Tokenizer) -> "pyarrow.BinaryArray":
    """Each token's bytes. A special token is a byte that no text has."""
    import pyarrow

    pieces = [tokenizer.token_bytes(token) or b"\xff" for token in range(tokenizer.vocab_size)]
    return pyarrow.array(pieces, pyarrow.binary())


def spell(codes: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of some tokens, and where each begins in them, then their number."""
    _, starts, text = _spellings(tokenizer).take(np.maximum(codes, ~codes)).buffers()
    offsets = np.frombuffer(starts, np.int32, len(codes) + 1).astype(np.int64)
    return np.frombuffer(text, np.uint8, offsets[-1]), offsets


def _windows(documents: Documents, part: np.ndarray) -> Iterator["_Window"]:
    size = WINDOW_BYTES // (1 if documents.tokenizer.byte_lengths.max() == 1 else 4)
    part, stop = np.asfortranarray(part), 0
    while len(rest := ranges.clip(part, stop, len(documents.codes))[:1]):
        start = int(rest[0, 0])
        window = _Window(documents, part, start, int(ranges.clip(part, start, start + size)[-1, 1]))
        advise(documents.codes)
        yield window
        stop = window.stop


class _Blocks(NamedTuple):
    starts: np.ndarray  # in the window's bytes
    documents: np.ndarray
    entries: np.ndarray


class _Window:
    """Some tokens as bytes, with enough around them for any passage to lie whole in one window."""

    def __init__(self, documents: Documents, part: np.ndarray, start: int, stop: int) -> None:
        first, last = documents.holding(np.array([start, stop - 1]))
        edges = np.array(documents.bounds[first : last + 2])
        self.is_chat = documents.is_chat[first : last + 1]
        if not self.is_chat[0]:
            edges[0] = max(edges[0], start - PASSAGE)
        if not self.is_chat[-1]:
            edges[-1] = min(edges[-1], stop + PASSAGE)
        self.first, self.stop = edges[0], edges[-1] if self.is_chat[-1] else stop
        self.text, self.offsets = spell(documents.codes[edges[0] : edges[-1]], documents.tokenizer)
        self.edges = self.offsets[edges - self.first]
        self.part = self.offsets[ranges.clip(part, edges[0], edges[-1]) - self.first]

    def blocks(self, dense: bool) -> _Blocks:
        """The blocks that tile this window's part, or with `dense` all those that can reach into it."""
        pieces = ranges.cut(self.part, self.edges)
        document = self.edges.searchsorted(pieces[:, 0], side="right") - 1
        begin, end = self.edges[document], self.edges[document + 1]
        whole = self.is_chat[document] | (end - begin < BLOCK)
        if dense:
            low = np.maximum(pieces[:, 0] - PASSAGE + 2, begin)
            counts = np.minimum(pieces[:, 1] + BLOCK - 1, end - BLOCK + 1) - low
        else:
            # One block lies on either side of a piece, for a passage that only begins or ends in it.
            inner = -(-ranges.lengths(pieces) // BLOCK)
            before, after = pieces[:, 0] > begin, pieces[:, 1] < end
            low, counts = pieces[:, 0] - BLOCK * before, before + inner + after
        counts[whole] = 1
        piece = np.repeat(np.arange(len(pieces)), counts)
        number = np.arange(len(piece)) - (counts.cumsum() - counts)[piece]
        starts = low[piece] + number * (1 if dense else BLOCK)
        if not dense:
            stops = pieces[piece, 1]
            starts = np.where(starts < stops, np.minimum(starts, stops - BLOCK), stops)
            starts = starts.clip(begin[piece], end[piece] - BLOCK)
        single = whole[piece]
        starts[single] = begin[whole]

        hashes = np.empty(len(piece), ENTRY)
        hashes[~single] = self._hash_blocks(starts[~single])
        text = self.text.data
        rows = zip(begin[whole].tolist(), end[whole].tolist(), strict=True)
        digests = b"".join(hashlib.blake2b(text[first:stop], digest_size=8).digest() for first, stop in rows)
        hashes[single] = np.frombuffer(digests, ENTRY)
        reach = (pieces[piece] - starts[:, None]).clip(1 - BLOCK, PASSAGE - 1) + BLOCK
        packed = (reach[:, 0] << _REACH_BITS | reach[:, 1]).astype(ENTRY)
        return _Blocks(starts, document[piece], hashes & ~_LOW_BITS | packed)

    def _hash_blocks(self, starts: np.ndarray) -> np.ndarray:
        hashes = np.zeros(len(starts), ENTRY)
        if len(starts):
            words = np.ndarray((len(self.text) - 7,), ENTRY, self.text, strides=(1,))  # one at every byte
            for offset in range(0, BLOCK, 8):
                hashes ^= hashes >> 29
                hashes += words[offset:][starts]
                hashes *= _MIX
        return hashes

    def matches(
        self, record: np.ndarray, dense: bool, reach: bool = True, salt: np.uint64 | int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that each block found in `record` stands for, and the number of its entries there."""
        starts, document, entries = self.blocks(dense)
        keys, inverse = np.unique((entries ^ salt) & ~_LOW_BITS, return_inverse=True)
        counts, low, high = _look_up(keys, record)
        hit, side = np.nonzero(counts[inverse])
        starts, document, key = starts[hit], document[hit], (inverse[hit], side)
        spans = np.stack([low[key], high[key]], axis=1)
        spans = starts[:, None] + (spans if reach else spans.clip(0, BLOCK))
        limits = np.stack([self.edges[document], self.edges[document + 1]], axis=1)
        spans = np.where(self.is_chat[document, None], limits, spans.clip(limits[:, :1], limits[:, 1:]))
        first = self.offsets.searchsorted(spans[:, 0], side="right") - 1
        stop = np.where(ranges.lengths(spans) > 0, self.offsets.searchsorted(spans[:, 1]), first)
        return self.first + np.stack([first, stop], axis=1), counts[key]


def _look_up(keys: np.ndarray, record: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of the sorted `keys`: the number of its entries, and their furthest reach back and ahead.

    Entries whose text begins after the block does have a column of their own, since a gap may precede them.
    """
    counts, high = np.zeros((2, len(keys), 2), np.int32)
    low = np.full_like(counts, _REACH_MASK)
    for block in blocks(record):
        first, stop = keys.searchsorted(block[0] & ~_LOW_BITS), keys.searchsorted(block[-1], side="right")
        starts = block.searchsorted(keys[first:stop])
        hit = np.flatnonzero(block[starts] <= keys[first:stop] | _LOW_BITS)
        spans = np.stack([starts[hit], block.searchsorted(keys[first + hit] | _LOW_BITS, side="right")], 1)
        reach = (block[ranges.positions(spans)] & _LOW_BITS).astype(np.int32)
        key = 2 * np.repeat(first + hit, ranges.lengths(spans)) + (reach >> _REACH_BITS > BLOCK)
        np.add.at(counts.ravel(), key, np.int32(1))
        np.minimum.at(low.ravel(), key, reach >> _REACH_BITS)
        np.maximum.at(high.ravel(), key, reach & _REACH_MASK)
    return counts, low - BLOCK, high - BLOCK
