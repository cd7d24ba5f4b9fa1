"""The trie objective as a source of weighted windows for the training loop."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from ..data.batches import Batch, Step
from ..errors import UserError
from .config import TrieConfig
from .corpus_trie import CorpusTrie
from .routing import key_share
from .suffixes import blocks, histogram
from .weights import EventWeights

# Each batch shape costs a trace of the model. Six widths pad decision-only windows by about a tenth.
MAX_WIDTHS = 6


class TrieSource:
    """One step for each group of windows that share a prefix, in an order drawn anew each super-epoch.

    A step's loss is the weighted mean over its group. The group reaches the model in micro-batches of at
    most `batch_size` full windows' worth of tokens, so its size does not affect memory.
    """

    def __init__(
        self, trie: CorpusTrie, config: TrieConfig, vocab_size: int, batch_size: int, seed: int
    ) -> None:
        self.trie, self.config, self.seed = trie, config, seed
        self.weights = EventWeights(trie, config, vocab_size)
        cut = self.weights.cut
        self.tokens_per_super_epoch = int(cut.sum())
        if not self.tokens_per_super_epoch:
            raise UserError(
                f"the training text is too short for a trie of depth {trie.depth}: it has no events"
            )
        self.widths = bucket_widths(histogram(cut, int(cut.max()) + 1))
        self._batch_tokens = batch_size * trie.depth

        first, sizes = trie.runs(config.group_prefix) if config.group_prefix else ([0], [len(trie)])
        scored = np.maximum.reduceat(cut, first) > 0
        self._first, self._sizes = np.asarray(first)[scored], np.asarray(sizes)[scored]
        _, self._subtree = np.unique(trie.text[trie.starts[self._first]], return_inverse=True)
        self._epoch_starts = [0]
        self._order = -1, np.empty(0, int)

    @property
    def steps_per_epoch(self) -> int:
        """The steps of a super-epoch from which nothing is dropped."""
        return len(self._first)

    def steps_in(self, super_epochs: int) -> int:
        """The steps of the first `super_epochs`, which vary under subtree dropout."""
        if not self.config.subtree_dropout:
            return super_epochs * self.steps_per_epoch
        while len(self._epoch_starts) <= super_epochs:
            self._add_epoch()
        return self._epoch_starts[super_epochs]

    def step(self, index: int) -> Step:
        group = self._group(index)
        span = int(self._first[group]), int(self._first[group] + self._sizes[group])
        total = sum(self.weights(rows, width).sum(dtype=np.float64) for rows, _, width in self._cut_up(*span))
        return Step(itertools.starmap(self._batch, self._cut_up(*span)), float(total))

    def _group(self, index: int) -> int:
        if self.config.subtree_dropout:
            while self._epoch_starts[-1] <= index:
                self._add_epoch()
            epoch = bisect.bisect_right(self._epoch_starts, index) - 1
        else:
            epoch = index // self.steps_per_epoch
        if self._order[0] != epoch:
            self._order = epoch, self._draw_order(epoch)
        return int(self._order[1][index - self.steps_in(epoch)])

    def _add_epoch(self) -> None:
        self._epoch_starts.append(self._epoch_starts[-1] + len(self._draw_order(len(self._epoch_starts) - 1)))

    def _draw_order(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch,)))
        order = random.permutation(self.steps_per_epoch)
        draws = random.random(self._subtree[-1] + 1)
        # The highest draw always stays, so that no super-epoch is empty.
        stays = draws >= min(self.config.subtree_dropout, draws.max())
        return order[stays[self._subtree[order]]]

    def _cut_up(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, int, int]]:
        """The rows and the shape of each micro-batch. Longest rows go first, so only the last is not full."""
        cut = self.weights.cut
        for block in blocks(start, stop):
            rows = block.start + np.argsort(-cut[block], kind="stable")[: np.count_nonzero(cut[block])]
            while len(rows):
                width = self.widths[bisect.bisect_left(self.widths, cut[rows[0]])]
                size = _batch_rows(len(rows), self._batch_tokens // width)
                yield rows[:size], size, width
                rows = rows[size:]

    def _batch(self, rows: np.ndarray, size: int, width: int) -> Batch:
        count = len(rows)
        rows = np.pad(rows, (0, size - count), mode="edge")
        tokens, weights = self.trie.windows(rows, width + 1), self.weights(rows, width)
        weights[count:] = 0
        share = key_share(self.config, weights.shape, self.trie.split[rows])
        return Batch(tokens[:, :-1], tokens[:, 1:], weights, key_share=share)


def _batch_rows(waiting: int, full: int) -> int:
    """One of three heights, so that neither the end of a group nor a tiny group is mostly padding."""
    if waiting > full // 2:
        return full
    return full // 64 if waiting <= full // 64 else max(1, full // 8)


def bucket_widths(counts: np.ndarray) -> list[int]:
    """The few widths, in rising order, that pad `counts[n]` windows of each length n the least."""
    lengths = np.flatnonzero(counts[1:]) + 1
    up_to = np.cumsum(counts[lengths])
    # best[i]: the fewest tokens that hold every window up to lengths[i], and the widths that do it.
    best = [(int(count * length), [int(length)]) for count, length in zip(up_to, lengths, strict=True)]
    for _ in range(MAX_WIDTHS - 1):
        costs, fewer = np.array([cost for cost, _ in best]), list(best)
        for last in range(1, len(lengths)):
            totals = costs[:last] + (up_to[last] - up_to[:last]) * lengths[last]
            below = int(totals.argmin())
            # Another shape must earn its trace.
            if totals[below] < 0.99 * costs[last]:
                best[last] = int(totals[below]), [*fewer[below][1], int(lengths[last])]
    return best[-1][1]
