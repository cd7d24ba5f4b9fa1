"""The trie objective as a weight on each position of each window.

An event's term is f(m)·(1 + λH/ln V) times the cross-entropy against the node's continuations. That
cross-entropy is the mean loss of the m windows through the node, so each of them carries 1/m of the factor.
"""

import math
from collections.abc import Callable

import numpy as np
import psutil

from ..errors import UserError
from .config import TrieConfig
from .corpus_trie import CorpusTrie
from .suffixes import blocks

BYTES_PER_NODE = 16
MASS_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "off": np.ones_like,
    "log": np.log1p,
    "sqrt": np.sqrt,
    "linear": np.positive,
}


class EventWeights:
    """Looks up the loss weights of any rows of `trie`. Only the nodes of mass above 1 are stored.

    `cut` holds, for each row, how many of its positions carry a loss.
    """

    def __init__(self, trie: CorpusTrie, config: TrieConfig, vocab_size: int) -> None:
        self.trie, self.config = trie, config
        self.cut = trie.kept
        if config.decision_buffer is not None:
            self.cut = np.minimum(trie.kept, trie.split + min(config.decision_buffer, trie.depth))

        count = int(np.maximum(np.diff(trie.common), 0).sum())
        if count * BYTES_PER_NODE > psutil.virtual_memory().total // 2:
            raise UserError(
                f"the text has {count:,} repeated passages of up to {trie.depth} tokens, too many for this "
                "machine's memory: lower --depth, or remove the duplicates"
            )
        # A node's key orders it by depth, then by first row, so one search finds the node around any row.
        self._keys, self._masses = np.empty(count, np.int64), np.empty(count, np.int32)
        levels = [slice(0, 0)]
        for depth in range(1, int(trie.common.max()) + 1):
            first, mass = trie.nodes(depth)
            levels.append(slice(levels[-1].stop, levels[-1].stop + len(first)))
            self._keys[levels[-1]], self._masses[levels[-1]] = depth * len(trie) + first, mass

        if config.joint_mass == "exact":
            self._row_at = np.zeros(len(trie.text), np.int32)
            self._row_at[trie.starts] = np.arange(len(trie), dtype=np.int32)
        elif config.joint_mass == "aggregate":
            self._mean_mass = _mean_masses(trie)

        self._weights = np.empty(count, np.float32)
        for depth, level in enumerate(levels[1:], start=1):
            self._weights[level] = self._weigh_level(depth, level, math.log(max(vocab_size, 2)))

    def __call__(self, rows: np.ndarray, width: int) -> np.ndarray:
        """The weights of the first `width` positions of `rows`: (rows, width) float32."""
        depths = np.arange(1, width + 1)
        scored = depths <= self.cut[rows, None]
        alone = depths >= self.trie.split[rows, None]
        weights = np.zeros(scored.shape, np.float32)
        at, position = np.nonzero(scored & ~alone)
        weights[at, position] = self._weights[self._find(rows[at], position + 1)]
        at, position = np.nonzero(scored & alone)
        weights[at, position] = MASS_FUNCTIONS[self.config.mass_weight](self._joint(rows[at], position + 1))
        return weights

    def _find(self, rows: np.ndarray, depths: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._keys, depths.astype(np.int64) * len(self.trie) + rows, side="right") - 1

    def _joint(self, rows: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Each window's part of S: the mass of its tokens from the one at `depths` to its last."""
        trie, factors = self.trie, np.ones(len(rows))
        if self.config.joint_mass == "aggregate":
            return self._mean_mass[trie.depth + 1 - depths]
        if self.config.joint_mass == "exact":
            rest, left = self._row_at[trie.starts[rows] + depths - 1], trie.length[rows] + 1 - depths
            repeated = left < trie.split[rest]
            factors[repeated] = self._masses[self._find(rest[repeated], left[repeated])]
        return factors

    def _weigh_level(self, depth: int, level: slice, max_entropy: float) -> np.ndarray:
        """The weight that each window takes from the stored nodes of one depth."""
        trie = self.trie
        first, mass = self._keys[level] - depth * len(trie), self._masses[level].astype(np.float64)
        joint_mass = mass
        if self.config.joint_mass != "off":
            joint_mass = np.zeros_like(mass)
            for block in blocks(0, len(trie)):
                rows = block.start + np.flatnonzero(trie.split[block] > depth)
                depths = np.full(len(rows), depth)
                np.add.at(joint_mass, self._find(rows, depths) - level.start, self._joint(rows, depths))
        weights = MASS_FUNCTIONS[self.config.mass_weight](joint_mass) / mass
        if self.config.entropy_weight:
            # H = ln m - Σ n ln n / m, in which continuations seen once add nothing.
            child, count = trie.repeats(depth + 1)
            parent = np.searchsorted(first, child, side="right") - 1
            entropy = np.log(mass) - np.bincount(parent, count * np.log(count), len(mass)) / mass
            weights *= 1 + self.config.entropy_weight * np.maximum(entropy, 0) / max_entropy
        return weights


def _mean_masses(trie: CorpusTrie) -> np.ndarray:
    """The mean mass of a node, indexed by depth."""
    means = np.ones(trie.depth + 1)
    for depth in range(1, int(trie.length.max()) + 1):
        windows = np.count_nonzero(trie.length >= depth)
        means[depth] = windows / (windows - np.count_nonzero(trie.common >= depth))
    return means
