"""The processes of one `mlx.launch`. The first owns the run folder and tells the others what is in it."""

import json
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map


class Peers:
    """Every method is collective: all processes call it, in the same order. Alone, each is free."""

    def __init__(self) -> None:
        self.group = mx.distributed.init()
        self.rank, self.size = self.group.rank(), self.group.size()
        self.leads = self.rank == 0

    def arrays_of_lead(self, tree: Any) -> Any:
        """The first process's arrays, in place of this one's of the same shapes."""
        if self.size == 1:
            return tree
        own = tree if self.leads else tree_map(mx.zeros_like, tree)
        shared = tree_map(lambda array: mx.distributed.all_sum(array, group=self.group), own)
        mx.eval(shared)
        return shared

    def value_of_lead(self, value: Any) -> Any:
        """The first process's `value`, which JSON must be able to hold."""
        if self.size == 1:
            return value
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        length = int(self.arrays_of_lead(mx.array([len(text)])).item())
        return json.loads(np.array(self.arrays_of_lead(mx.array(np.resize(text, length)))).tobytes())

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        return int(mx.distributed.all_gather(mx.array([number]), group=self.group).max())
