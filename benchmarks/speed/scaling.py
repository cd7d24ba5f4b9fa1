"""Whether the cost of a token stays flat as the context grows."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_triple import profiling
from mlx_triple.models.config import make_config
from mlx_triple.models.memory import Workload
from mlx_triple.support.timing import Contender, interleave

from . import kernels
from .settings import Rank, Settings, Task


def tasks(settings: Settings) -> Iterator[Task]:
    for size in settings.sizes[:2]:
        for mode in ("forward", "decode"):
            yield Task(Rank.CHEAP, f"{size}, {mode}", functools.partial(_speed, settings, size, mode))
    for key_count, multiples in ((kernels.BYTE_KEYS, (4, 16, 64)), (None, (2, 8))):
        lengths = [settings.scaling_lengths[0] * multiple for multiple in multiples]
        yield Task(Rank.CHEAP, "retrieval's memory", functools.partial(_retrieval_memory, key_count, lengths))


def _speed(settings: Settings, size: str, mode: str) -> dict[str, list[Any]]:
    """`triple` at a short and a long length, in turns and at one batch size."""
    config = make_config("triple", size)
    entries = [(config, Workload(mode, n, 1, settings.dtype)) for n in settings.scaling_lengths]
    found = profiling.compare(entries, 2 * settings.repeats - 1)
    return {"speed": [{"group": size, **dataclasses.asdict(row)} for row in found]}


def _retrieval_memory(key_count: int | None, lengths: list[int]) -> dict[str, list[Any]]:
    """Peak memory of `topk_retrieve`, forward and backward, with its inputs and gradients."""
    rows = []
    for length in lengths:
        case = kernels.retrieval_case(1, length, mx.float32, key_count)
        (timing,) = interleave([Contender(functools.partial(kernels.make_job, case, None, True))], 1)
        rows.append({"form": case.shape, "seq_len": length, "peak_memory_bytes": timing.peak_memory_bytes})
    return {"memory": rows}
