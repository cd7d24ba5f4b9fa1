"""What the training loop consumes. Text, recall tasks and the trie all reach it in this form."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np


class Batch(NamedTuple):
    """One forward pass. A weight of zero leaves a target unscored."""

    inputs: np.ndarray  # (B, T) int32
    targets: np.ndarray  # (B, T) int32, or (B, N) with `positions`
    weights: np.ndarray  # float32, shaped as `targets`
    positions: np.ndarray | None = None  # (B, N) int32: the only time steps that reach the output head
    key_share: np.ndarray | None = None  # (layers or 1, B, T) float32: see `LanguageModel.hidden`


class Step(NamedTuple):
    """One update. Its loss is the weighted sum of the batches' losses over `total_weight`."""

    batches: Iterable[Batch]
    total_weight: float


class BatchSource(Protocol):
    def step(self, index: int) -> Step:
        """The data of update `index`, from 0. It depends on nothing else, which makes resuming exact."""
        ...
