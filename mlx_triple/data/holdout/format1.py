"""The split of a format-1 run, which goes by position alone. Such a run resumes with it."""

import numpy as np

from .. import ranges
from ..stream import SHORTEST_DIVISIBLE, check_divisible

# A hold-out from long documents is made of blocks of about this many tokens.
BLOCK_TOKENS = 4096


def first_split(
    bounds: np.ndarray, fraction: float, pack: bool, chats: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The training and validation segments of documents with these `bounds`.

    Every n-th document is held out where that gives about the right share, and in `chats`; else blocks are.
    """
    documents, length = len(bounds) - 1, int(bounds[-1])
    # The small terms keep 20 * 0.05 and its like on the right side of a whole number.
    ranks = np.arange(1, max(int(documents * fraction + 1e-6), 1) + 1)
    chosen = np.minimum(np.ceil(ranks / fraction - 1e-6), documents).astype(np.int64) - 1
    held = np.stack([bounds[chosen], bounds[chosen + 1]], axis=1)
    if not pack:
        check_divisible(length, documents, pack)
        return np.delete(ranges.between(bounds), chosen, axis=0), held

    representative = len(held) >= 4 and fraction / 2 <= ranges.total(held) / length <= fraction * 2
    if not (representative or (chats and documents > 1)):
        check_divisible(length, documents, pack)
        size = max(round(length * fraction), SHORTEST_DIVISIBLE // 4)
        count = max(size // BLOCK_TOKENS, min(size // 128, 8), 1)
        stops = np.arange(1, count + 1) * length // count
        held = np.stack([stops - size // count, stops], axis=1)
    return ranges.subtract(np.array([[0, length]]), held), held
