"""The phrase search in NumPy: the plain path outside `mx.compile`, and the index of a long context.

Both sort positions by the phrase that ends there, a few tokens at a time, and stop refining a phrase once
it has too few occurrences to fill k places. The best k matches are then among the occurrences of that rare
phrase and the newest k of the one before it. A hash may filter, but tokens decide.

A text is int32 ids plus one. Zero is a gap, which matches nothing. It opens with `buckets[-1]` gaps.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

Buckets = tuple[int, ...]
Found = tuple[
    np.ndarray, np.ndarray
]  # positions in the text, and lengths that are 0 for no match: (Q, k) each

KEY_BITS = 63
MANY = 1024
RECENT = 4096
BLOCK = 1 << 15


class _Step(NamedTuple):
    """Lengthens phrases. A sort key is the shorter phrase's group, the tokens at `lags`, and the position."""

    lags: range
    token_bits: int
    position_bits: int

    def keys(self, text: np.ndarray, groups: np.ndarray, positions: np.ndarray, start: int) -> np.ndarray:
        """Positions count from `start`, so that a shifted view of the text gives the token at each lag."""
        keys = groups.astype(np.int64)
        for lag in self.lags:
            keys <<= self.token_bits
            keys |= text[start - lag :].take(positions)
        keys <<= self.position_bits
        return keys


def _steps(buckets: Buckets, largest: int, groups: int, positions: int) -> Iterator[_Step]:
    token_bits, position_bits = int(largest).bit_length(), positions.bit_length()
    most = (KEY_BITS - position_bits - int(groups).bit_length()) // token_bits
    for done, bucket in zip((0, *buckets), buckets, strict=False):
        for lag in range(done, bucket, most):
            yield _Step(range(lag, min(lag + most, bucket)), token_bits, position_bits)


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The indices of several ranges, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def _newest(keys: np.ndarray, step: _Step, first: np.ndarray, stop: np.ndarray, k: int) -> np.ndarray:
    """The positions of the last k keys in each range, or -1."""
    at = stop[:, None] - np.arange(1, k + 1)
    return np.where(at >= first[:, None], keys.take(at, mode="clip") & (1 << step.position_bits) - 1, -1)


@functools.cache
def floors(buckets: Buckets) -> np.ndarray:
    """The bucket of each length from 0 to the longest."""
    edges = np.array((0, *buckets))
    return edges[edges.searchsorted(np.arange(buckets[-1] + 1), "right") - 1]


def _best(phrases: np.ndarray, text: np.ndarray, candidates: np.ndarray, k: int, buckets: Buckets) -> Found:
    """Measure and rank candidates (Q, C), which may repeat, against phrases (Q, longest) in text order."""
    longest = buckets[-1]
    same = np.zeros((*candidates.shape, longest + 1), bool)
    theirs = _phrases(text, candidates, longest)
    np.equal(theirs[..., ::-1], np.where(phrases, phrases, -1)[:, None, ::-1], out=same[..., :-1])
    lengths = floors(buckets).take(same.argmin(axis=-1))
    ranks = np.sort(np.where(lengths > 0, lengths << 32 | candidates, 0), axis=1)
    ranks[:, :-1] *= ranks[:, :-1] != ranks[:, 1:]
    ranks = np.sort(ranks, axis=1)[:, : -k - 1 : -1]
    return ranks & 0xFFFFFFFF, ranks >> 32


def _phrases(text: np.ndarray, queries: np.ndarray, longest: int) -> np.ndarray:
    windows = np.ndarray((len(text) + 1 - longest, longest), text.dtype, text, strides=text.strides * 2)
    return windows[queries + 1]


def _worth_sorting(text: np.ndarray, start: int, first: int, stop: int, k: int) -> np.ndarray:
    """The positions from `start` on that may be among the best k of the queries from `first` to `stop`.

    A match of one or two tokens cannot be if the recent text holds k as good, which rules out most of a long
    history. Positions index `text` here, and a hash that collides only keeps one too many.
    """
    recent = first - RECENT
    short = text[start - 2 : stop].astype(np.uint16)
    hashes, exact = np.zeros(stop - start, np.uint16), np.zeros(stop - recent, np.int64)
    keep = np.arange(start, stop) >= recent
    for lag in range(3):
        hashes = hashes * np.uint16(263) + short[2 - lag : len(short) - lag]
        wanted = hashes[first - start :]
        if lag < 2:
            exact = exact << 31 | text[recent - lag : stop - lag]
            seen, asked = np.sort(exact[:RECENT]), exact[RECENT:]
            wanted = wanted[seen.searchsorted(asked, "right") - seen.searchsorted(asked) < k]
        table = np.zeros(1 << 16, bool)
        table[wanted] = True
        keep |= table.take(hashes)
    return np.flatnonzero(keep) + start


def search(
    text: np.ndarray, spans: np.ndarray, queries: np.ndarray, k: int, buckets: Buckets, window: int
) -> Found:
    """The matches of ascending `queries`, each within its own of `spans` (n, 2) and `window` positions.

    Positions count from the end of the opening gaps. There are as many gaps between two spans, and each span
    ends with its queries.
    """
    longest, parts = buckets[-1], []
    for (start, stop), first in zip(spans.tolist(), queries[queries.searchsorted(spans[:, 0])], strict=True):
        few = longest > 1 and stop - first <= min(MANY, window - RECENT) and first - start > 2 * RECENT
        places = (start + longest, first + longest, stop + longest)
        parts.append(_worth_sorting(text, *places, k) - longest if few else np.arange(start, stop))
    positions, groups = np.concatenate(parts), np.repeat(np.arange(len(spans)), list(map(len, parts)))
    asking, own = np.arange(len(queries)), spans[:, 1].searchsorted(queries, "right")
    candidates = np.full((2, len(queries), k), -1)
    for step in _steps(buckets, text.max(), len(queries), len(text)):
        keys = step.keys(text, groups, positions, longest)
        keys |= positions
        keys.sort()
        at = queries[asking]
        wanted = step.keys(text, own, at, longest)
        first, stop = keys.searchsorted(wanted | np.maximum(at - window, 0)), keys.searchsorted(wanted | at)
        common = stop - first >= k
        if step.lags.stop in buckets:
            candidates[common.astype(int), asking] = _newest(keys, step, first, stop, k)
        else:
            candidates[0, asking[~common]] = _newest(keys, step, first[~common], stop[~common], k)
        if not common.any() or step.lags.stop == longest:
            break
        # The phrases that a query still follows go on, from its oldest match to its own position.
        asking, first, stop = asking[common], first[common], stop[common]
        _, leader, own = np.unique(wanted[common], return_index=True, return_inverse=True)
        ends = np.zeros(len(leader), np.int64)
        np.maximum.at(ends, own, stop)
        sizes = ends - first[leader]
        positions = keys.take(_ranges(first[leader], sizes)) & (1 << step.position_bits) - 1
        groups = np.repeat(np.arange(len(sizes)), sizes)
    return _best(_phrases(text, queries, longest), text, np.concatenate(candidates, axis=1), k, buckets)


def search_last(text: np.ndarray, spans: np.ndarray, k: int, buckets: Buckets, window: int) -> Found:
    """`search` for each span's last position alone, as in decoding, where filtering beats sorting."""
    longest, queries = buckets[-1], spans[:, 1] - 1
    phrases, candidates = _phrases(text, queries, longest), np.full((2, len(spans), k), -1)
    for row, (start, last) in enumerate(zip(spans[:, 0].tolist(), queries.tolist(), strict=True)):
        oldest, phrase = max(last - window, start), phrases[row].tolist()
        alive = np.flatnonzero(text[longest + oldest : longest + last] == phrase[-1]) + oldest
        # Where a text repeats without end, the newest matches are full, and filtering would remove nothing.
        if len(alive) > MANY and (_phrases(text, alive[-k:], longest) == phrases[row]).all():
            alive = alive[-k:]
        for length in range(1, longest + 1):
            if len(alive) <= k:
                candidates[0, row, : len(alive)] = alive
                break
            if length in buckets:
                candidates[1, row] = alive[-k:]
            if length < longest:
                alive = alive[text[longest - length :].take(alive) == phrase[-1 - length]]
    return _best(phrases, text, np.concatenate(candidates, axis=1), k, buckets)


class _Runs(NamedTuple):
    """Sorted keys, with the end and the size of each phrase's run of them."""

    keys: np.ndarray
    stops: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(
        cls, step: _Step, text: np.ndarray, groups: np.ndarray, positions: np.ndarray, start: int
    ) -> "_Runs":
        """`positions` become the keys, a block at a time: fresh memory costs more than the sort."""
        keys, ends = positions, np.ones(len(positions), bool)
        blocks = [slice(first, first + BLOCK) for first in range(0, len(keys), BLOCK)]
        for block in blocks:
            keys[block] |= step.keys(text, groups[block], keys[block], start)
        keys.sort()
        for block in blocks:
            ends[:-1][block] = keys[1:][block] ^ keys[:-1][block] >= 1 << step.position_bits
        stops = np.flatnonzero(ends) + 1
        return cls(keys, stops, np.diff(stops, prepend=0))

    def newest(self, k: int) -> np.ndarray:
        kept = np.minimum(self.sizes, k)
        return self.keys.take(_ranges(self.stops - kept, kept))


class Index:
    """The newest k occurrences of every phrase that `search` could ask for, in a text that never changes."""

    def __init__(self, text: np.ndarray, k: int, buckets: Buckets) -> None:
        self.text, self.k, self.buckets = text, k, buckets
        self.largest = int(text.max())
        longest = buckets[-1]
        # A match is of use only if a token follows it.
        positions = np.flatnonzero(np.logical_and(text[longest:-1], text[longest + 1 :]))
        steps = list(_steps(buckets, self.largest + 1, len(text) // k, len(text)))
        # Gathering from narrow numbers stays in the processor's cache.
        text = text.astype(np.min_scalar_type(self.largest))
        # One sort of the whole text serves every length that fits in a key: the newest occurrences of a short
        # phrase are among those of its longer forms. One more than k tells which phrases are common.
        _, token_bits, position_bits = steps[0]
        reach = max(s.lags.stop for s in steps if s.lags.stop * token_bits + position_bits <= KEY_BITS)
        wide = _Step(range(reach), token_bits, position_bits)
        whole = _Runs.of(wide, text, np.zeros(len(positions), np.int8), positions, longest)
        positions = whole.newest(k + 1) & (1 << position_bits) - 1
        groups = np.zeros(len(positions), np.int32)
        self.levels: list[tuple[_Step, np.ndarray, np.ndarray]] = []
        for step in steps:
            if not len(positions):
                break
            runs = _Runs.of(step, text, groups, positions, longest)
            refined = runs.keys[runs.stops[runs.sizes > k] - 1] >> position_bits
            self.levels.append((step, runs.newest(k), refined))
            if step.lags.stop == reach:
                runs = whole
                del whole
            common = runs.sizes > k
            positions = runs.keys[np.repeat(common, runs.sizes)]
            positions &= (1 << position_bits) - 1
            groups = np.repeat(np.arange(common.sum(), dtype=np.int32), runs.sizes[common])

    def search(self, phrases: np.ndarray) -> Found:
        """The matches of phrases (Q, longest), in text order."""
        k, longest = self.k, self.buckets[-1]
        known = np.where((phrases > 0) & (phrases <= self.largest), phrases, self.largest + 1).ravel()
        asking, own = np.arange(len(phrases)), np.zeros(len(phrases), np.int64)
        candidates = np.full((2, len(phrases), k), -1)
        for step, keys, refined in self.levels:
            wanted = step.keys(known, own, asking * longest, longest - 1)
            first, stop = keys.searchsorted(wanted), keys.searchsorted(wanted + (1 << step.position_bits))
            own = refined.searchsorted(wanted >> step.position_bits)
            common = refined.searchsorted(wanted >> step.position_bits, "right") > own
            newest = _newest(keys, step, first, stop, k)
            candidates[0, asking[~common]] = newest[~common]
            if step.lags.stop in self.buckets:
                candidates[1, asking[common]] = newest[common]
            asking, own = asking[common], own[common]
            if not len(asking):
                break
        return _best(phrases, self.text, np.concatenate(candidates, axis=1), k, self.buckets)
