"""A corpus trie held as its windows in sorted order.

Row r is the r-th smallest window. A node of depth j is a run of rows that agree on their first j tokens, so
its mass is the length of the run, and no node needs an object of its own.
"""

from collections.abc import Iterable

import numpy as np
import psutil

from ..errors import UserError
from .config import check_depth
from .repeats import longest_repeats
from .suffixes import blocks, join, sort_suffixes

BYTES_PER_TOKEN = 40
MAX_TOKENS = 2**31 - 1


class CorpusTrie:
    """The trie of every window of `segments`, to `depth`. No window crosses from a segment into another.

    Each of these has one entry a row:
        starts   where the window begins in `text`
        length   the nodes on its path: `depth`, or fewer near the end of a segment
        shared   the tokens, the last target included, that it has in common with the row before
        common   the nodes that it has in common with the row before
        split    d_split, the first depth at which it is alone; above `length` if it never is
        kept     the nodes on its path that are events
    """

    def __init__(self, segments: Iterable[np.ndarray], depth: int) -> None:
        check_depth(depth)
        segments = list(segments)
        if not any(len(segment) > 1 for segment in segments):
            raise UserError("the text is too short for a trie: it needs at least two tokens in a row")
        self.depth = depth
        self.token_count = sum(map(len, segments))
        check_size(self.token_count + len(segments))
        self.text, self.ids = join(segments)
        del segments
        self.starts, self.length, self.shared, self.passages = _sorted_windows(self.text, depth)
        self.common = np.minimum(self.shared, np.roll(self.length, 1))
        # Row 0 shares nothing, so rolling it to the end also closes the last row.
        self.split = np.maximum(self.common, np.roll(self.common, -1)) + 1
        self.kept = self._retained()

    def __len__(self) -> int:
        return len(self.starts)

    def windows(self, rows: np.ndarray, width: int) -> np.ndarray:
        """The first `width` tokens of each row, (rows, width). What lies past a row's target is filler."""
        return self.ids[self.text.take(self.starts[rows, None] + np.arange(width), mode="clip")]

    def runs(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the size of each run of rows that agree on their first `width` tokens."""
        return _runs(self.shared < width)

    def nodes(self, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the mass of each node at `depth` whose mass is above 1."""
        return _long_runs(self.common >= depth)

    def repeats(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The `runs` of more than one row."""
        return _long_runs(self.shared >= width)

    def find_split(self, windows: np.ndarray) -> np.ndarray:
        """d_split of any token windows (B, T): the first depth at which the mass is at most 1. (B,)"""
        windows = windows[:, : self.depth]
        low, high = np.zeros(len(windows), np.int64), np.full(len(windows), len(self))
        for _ in range(len(self).bit_length()):
            middle = (low + high) // 2
            _, before = self._compare(middle, windows)
            low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
        # The two rows that go furthest with a window lie within two places of where it would be inserted.
        nearby = [self._compare(low + offset, windows)[0] for offset in (-2, -1, 0, 1)]
        return np.sort(nearby, axis=0)[-2] + 1

    def _compare(self, rows: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many nodes each row has in common with its window, and whether the row sorts before it."""
        real = (rows >= 0) & (rows < len(self))
        rows = rows.clip(0, len(self) - 1)
        width, length = windows.shape[1], self.length[rows]
        tokens = np.where(np.arange(width) <= length[:, None], self.windows(rows, width), -1)
        matched = np.logical_and.accumulate(tokens == windows, axis=1).sum(axis=1)
        at = np.arange(len(rows)), np.minimum(matched, width - 1)
        before = np.where(matched < width, tokens[at] < windows[at], length < width)
        return np.minimum(matched, length) * real, before & real

    def _retained(self) -> np.ndarray:
        """Drop the chains that run into the end of a segment before they branch or reach full depth.

        Short rows that each extend the one before form a single path. It survives only as far as another
        row goes with it, which is as far as one of its two neighbours does.
        """
        short = np.flatnonzero(self.length < self.depth).astype(np.int32)
        first, sizes = _runs(self.shared[short] == self.common[short])
        after = short[first + sizes - 1] + 1
        reach = np.maximum(self.shared[short[first]], self.shared.take(after, mode="wrap"))
        del first, after
        kept = self.length.copy()
        kept[short] = np.minimum(kept[short], np.repeat(reach, sizes))
        return kept


def _runs(opens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first = np.flatnonzero(opens).astype(np.int32)
    return first, np.diff(first, append=np.int32(len(opens)))


def _long_runs(continues: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    edges = np.flatnonzero(np.diff(continues, append=False))
    return edges[::2], edges[1::2] - edges[::2] + 1


def check_size(tokens: int) -> None:
    """Refuse a corpus whose trie would not fit in memory."""
    limit = min(MAX_TOKENS, psutil.virtual_memory().total // BYTES_PER_TOKEN)
    if tokens > limit:
        raise UserError(
            f"a trie of {tokens:,} tokens does not fit: this machine holds one of up to {limit:,}. "
            "Use a part of the text (`trie stats` takes --max-tokens)"
        )


def _sorted_windows(text: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[slice]]:
    """`starts`, `length` and `shared` for each suffix of `text` that has a node, and the longest repeats."""
    starts, lcp = sort_suffixes(text)
    repeats = longest_repeats(text, starts, lcp)
    room = np.full(len(text), depth + 1, np.int16)
    ends = np.flatnonzero(text == 0)
    for distance in range(depth, -1, -1):
        room[ends[ends >= distance] - distance] = distance
    size = np.empty_like(room)
    for block in blocks(0, len(starts)):
        size[block] = room[starts[block]]
    shared = np.minimum(lcp, size, out=lcp).astype(np.int16)
    del lcp, room
    has_node = size > 1
    # A segment's last token sorts first among the suffixes that begin with it, so its successor starts anew.
    shared[1:][~has_node[:-1]] = 0
    return starts[has_node], size[has_node] - 1, shared[has_node], repeats
