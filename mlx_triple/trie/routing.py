"""Depth routing: the share of each position's gradient that trains the key weights."""

from typing import TYPE_CHECKING

import numpy as np

from ..data.batches import Batch, BatchSource, Step
from .config import TrieConfig

if TYPE_CHECKING:
    from .corpus_trie import CorpusTrie


def key_share(config: TrieConfig, shape: tuple[int, ...], splits: np.ndarray | None) -> np.ndarray | None:
    """`Batch.key_share` for inputs of `shape` (B, T). Per-leaf routing reads each window's d_split (B,)."""
    if config.routing == "off":
        return None
    if config.routing == "per-leaf":
        assert splits is not None
        thresholds = splits[None, :, None]
    else:
        thresholds = np.array(config.thresholds, np.float64)[:, None, None]
    margin = thresholds - np.arange(1, shape[1] + 1)
    if config.routing == "soft" or config.routing_sharpness:
        # The logistic function, in a form that cannot overflow.
        share = (1 + np.tanh((config.routing_sharpness or 1.0) * margin / 2)) / 2
    else:
        share = margin >= 0
    return np.broadcast_to(share, (len(share), *shape)).astype(np.float32)


class RoutedWindows:
    """Adds routing to plain window training, in which a position's depth is its index plus one."""

    def __init__(self, windows: BatchSource, config: TrieConfig, trie: "CorpusTrie | None" = None) -> None:
        self.windows, self.config, self.trie = windows, config, trie

    def step(self, index: int) -> Step:
        batches, total_weight = self.windows.step(index)
        return Step(map(self._route, batches), total_weight)

    def _route(self, batch: Batch) -> Batch:
        splits = None if self.trie is None else self.trie.find_split(batch.inputs)
        return batch._replace(key_share=key_share(self.config, batch.inputs.shape, splits))
