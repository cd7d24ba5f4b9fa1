"""Finding rows and replies that are too short to be passages, where another text quotes them whole."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..stream import Documents, TokenStream
from .passages import ENTRY, PASSAGE, WINDOW_BYTES, spell

SHORTEST = 16  # bytes; less is a common phrase
# A special token as `spell` writes it, or what chat templates put before a message.
_BETWEEN_ROWS = re.compile(rb"[\xff\n](?:system|user|assistant|tool):?\n|\xff|</think>")
_BITS, _MIX = 24, np.uint64(0x9E3779B97F4A7C15)


def find_quotes(context: Documents, scored: TokenStream) -> np.ndarray:
    """Where `context` quotes a short row of `scored`, or has a short row that `scored` quotes."""
    tokenizer = context.tokenizer
    spelled, offsets = spell(context.codes, tokenizer)
    text = spelled.tobytes()
    own, quotes = _Quotes(_rows(text)), set()
    for start in range(0, len(scored), WINDOW_BYTES):
        ids, counts = scored.read(start, start + WINDOW_BYTES + PASSAGE)
        part = spell(np.where(counts, ids, tokenizer.eos_id), tokenizer)[0].tobytes()
        quotes |= _rows(part) | {part[first:stop] for first, stop in own.find(part)}
    starts, stops = np.array([*_Quotes(quotes).find(text)], np.int64).reshape(-1, 2).T
    return np.stack([offsets.searchsorted(starts, side="right") - 1, offsets.searchsorted(stops)], axis=1)


def _rows(text: bytes) -> set[bytes]:
    return {row for row in map(bytes.strip, _BETWEEN_ROWS.split(text)) if SHORTEST <= len(row) < PASSAGE}


def _heads(text: bytes) -> np.ndarray:
    """A short hash of the `SHORTEST` bytes at each position."""
    words = np.ndarray((len(text) - 7,), ENTRY, text, strides=(1,))
    first = words[:-8] * _MIX
    return ((first ^ first >> 29) + words[8:]) * _MIX >> 64 - _BITS


class _Quotes:
    """Many strings to search for at once. A table of their beginnings rules out nearly every position."""

    def __init__(self, quotes: set[bytes]) -> None:
        self.quotes, self.begun = quotes, np.zeros(1 << _BITS, bool)
        self.lengths: dict[bytes, set[int]] = defaultdict(set)
        for quote in quotes:
            self.lengths[quote[:SHORTEST]].add(len(quote))
        if quotes:
            self.begun[_heads(b"".join(self.lengths))[::SHORTEST]] = True

    def find(self, text: bytes) -> Iterator[tuple[int, int]]:
        for start in range(0, len(text) - SHORTEST + 1, WINDOW_BYTES) if self.quotes else ():
            heads = _heads(text[start : start + WINDOW_BYTES + SHORTEST - 1])
            for at in (start + np.flatnonzero(self.begun[heads])).tolist():
                for length in self.lengths.get(text[at : at + SHORTEST], ()):
                    if (quote := text[at : at + length]) in self.quotes:
                        yield at, at + len(quote)
