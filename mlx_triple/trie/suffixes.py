"""The suffix array and LCP array of a tokenised corpus."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydivsufsort import divsufsort, kasai

# NumPy widens indices to 64 bits, so passes over the corpus go a block at a time to keep temporaries small.
BLOCK = 1 << 16


def blocks(start: int, stop: int) -> Iterator[slice]:
    for first in range(start, stop, BLOCK):
        yield slice(first, min(first + BLOCK, stop))


def histogram(values: np.ndarray, size: int) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for block in blocks(0, len(values)):
        counts += np.bincount(values[block], minlength=size)
    return counts


def join(segments: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Join segments into one text, in the narrowest type, with the symbol 0 after each.

    Returns the text and `ids`, which maps a symbol back to its token. Symbols keep the tokens' order.
    """
    tokens = np.concatenate(segments)
    seen = np.zeros(int(tokens.max()) + 1, bool)
    for block in blocks(0, len(tokens)):
        seen[tokens[block]] = True
    symbols = np.cumsum(seen).astype(np.min_scalar_type(int(seen.sum())))
    text = np.empty(len(tokens), symbols.dtype)
    for block in blocks(0, len(tokens)):
        text[block] = symbols[tokens[block]]
    ends = np.cumsum([len(segment) for segment in segments])
    return np.insert(text, ends, 0), np.append(0, np.flatnonzero(seen)).astype(np.int32)


def sort_suffixes(text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The suffixes' starts in sorted order, and how many symbols each shares with the one before."""
    starts = divsufsort(text) if text.itemsize == 1 else _sort_wide(text)
    shared = kasai(text, starts)
    shared[1:], shared[0] = shared[:-1], 0
    return starts, shared


def _sort_wide(text: np.ndarray) -> np.ndarray:
    """Sort the suffixes of the big-endian bytes and keep those that start a symbol.

    The library does the same for wide types, but needs over 40 bytes a token for a large vocabulary.
    """
    width = (int(text.max()).bit_length() + 7) // 8
    digits = np.empty((len(text), width), np.uint8)
    for place in range(width):
        digits[:, -1 - place] = text >> (8 * place)
    order = divsufsort(digits.ravel())
    starts = np.empty(len(text), np.int32)
    filled = 0
    for block in blocks(0, len(order)):
        aligned = order[block][order[block] % width == 0]
        starts[filled : filled + len(aligned)] = aligned // width
        filled += len(aligned)
    return starts
