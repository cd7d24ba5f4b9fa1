"""The text before each training row, which the phrase lookup reads and the layers never see."""

import random

import numpy as np

from .batches import Batch, BatchSource, Step
from .stream import TokenStream

# Rows take these bounds on the length of their history in turn. A model that always had a long history is bad
# without one, and prompts are short.
LENGTHS = ((0, 0), (1024, 16_384), (65_536, 65_536), (16, 1024), (65_536, 65_536), (1024, 16_384))


class WithHistories:
    """Gives each row of `windows` up to `longest` of the tokens before it, chosen by the step alone."""

    def __init__(self, windows: BatchSource, stream: TokenStream, longest: int, seed: int) -> None:
        self.windows, self.stream, self.longest, self.seed = windows, stream, longest, seed

    def step(self, index: int) -> Step:
        batches, total_weight = self.windows.step(index)
        batches = list(batches)
        rows = sum(len(batch.inputs) for batch in batches)
        draw = random.Random(f"{self.seed}/history/{index}").random
        bounds = (LENGTHS[row % len(LENGTHS)] for row in range(index * rows, (index + 1) * rows))
        lengths = iter([int(low * (high / low) ** draw()) if low else 0 for low, high in bounds])
        return Step(
            (self._add(batch, [next(lengths) for _ in batch.inputs]) for batch in batches), total_weight
        )

    def _add(self, batch: Batch, lengths: list[int]) -> Batch:
        if batch.starts is None:
            return batch
        sizes = np.minimum(np.minimum(lengths, self.longest), batch.starts)
        # A row that wraps round to the stream's start would find its own targets in its history.
        sizes[batch.starts + batch.inputs.shape[1] >= len(self.stream)] = 0
        history = np.zeros((len(sizes), max(sizes.max(), 1)), np.int32)
        for row, start, size in zip(history, batch.starts.tolist(), sizes.tolist(), strict=True):
            row[len(row) - size :] = self.stream.read(start - size, start)[0] + 1
        return batch._replace(history=history)
