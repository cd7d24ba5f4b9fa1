"""Sets of positions, as (n, 2) arrays of starts and stops in order."""

import numpy as np

NOTHING = np.empty((0, 2), np.int64)
_FAR = 1 << 60


def between(edges: np.ndarray) -> np.ndarray:
    """The ranges from each edge to the next."""
    return np.stack([edges[:-1], edges[1:]], axis=1)


def lengths(ranges: np.ndarray) -> np.ndarray:
    return ranges[:, 1] - ranges[:, 0]


def total(ranges: np.ndarray) -> int:
    return int(lengths(ranges).sum())


def union(*parts: np.ndarray) -> np.ndarray:
    """The fewest ranges that cover `parts`, which may overlap and come in any order."""
    ranges = np.concatenate([NOTHING, *parts])
    ranges = ranges[lengths(ranges) > 0]
    starts, stops = np.sort(ranges[:, 0]), np.sort(ranges[:, 1])
    apart = starts[1:] > stops[:-1]
    return np.stack([np.append(starts[:1], starts[1:][apart]), np.append(stops[:-1][apart], stops[-1:])], 1)


def _gaps(ranges: np.ndarray) -> np.ndarray:
    return np.concatenate([[-_FAR], ranges.ravel(), [_FAR]]).reshape(-1, 2)


def subtract(ranges: np.ndarray, removed: np.ndarray) -> np.ndarray:
    return union(_gaps(union(_gaps(union(ranges)), removed)))


def intersect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return subtract(first, _gaps(union(second)))


def clip(ranges: np.ndarray, start: int, stop: int) -> np.ndarray:
    """What lies from `start` to `stop`, found without reading the rest."""
    near = ranges[ranges[:, 1].searchsorted(start, side="right") : ranges[:, 0].searchsorted(stop)]
    return near.clip(start, stop)


def cut(ranges: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The same positions, in pieces that cross none of `edges`."""
    first, stop = edges.searchsorted(ranges[:, 0], side="right"), edges.searchsorted(ranges[:, 1])
    inner = edges[positions(np.stack([first, stop], axis=1))]
    return np.sort(np.concatenate([ranges.ravel(), inner, inner])).reshape(-1, 2)


def positions(ranges: np.ndarray) -> np.ndarray:
    """Every position of each range in turn."""
    sizes = lengths(ranges)
    return np.repeat(ranges[:, 1] - sizes.cumsum(), sizes) + np.arange(sizes.sum())


def select(ranges: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Where `parts` lie, which count positions as if `ranges` were laid end to end."""
    offsets = np.append(0, lengths(ranges).cumsum())
    pieces = cut(parts, offsets)
    index = offsets.searchsorted(pieces[:, 0], side="right") - 1
    return union(pieces + (ranges[index, 0] - offsets[index])[:, None])
