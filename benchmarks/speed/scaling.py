"""Whether the cost of a token stays flat as the context grows."""

import dataclasses
import functools
from typing import Any

import mlx.core as mx

from mlx_triple import profiling
from mlx_triple.models.config import make_config
from mlx_triple.models.memory import Workload
from mlx_triple.support.timing import Contender, interleave

from . import kernels
from .settings import Settings, progress


def run(settings: Settings) -> dict[str, Any]:
    return {"speed": _speed(settings), "memory": _retrieval_memory(settings)}


def _speed(settings: Settings) -> list[dict[str, Any]]:
    """`triple` at a short and a long length, in turns and at one batch size."""
    rows = []
    for size in settings.sizes[:2]:
        config = make_config("triple", size)
        for mode in ("forward", "decode"):
            progress(f"scaling: {size}, {mode}")
            entries = [(config, Workload(mode, n, 1, settings.dtype)) for n in settings.scaling_lengths]
            found = profiling.compare(entries, 2 * settings.repeats - 1)
            rows += [{"group": size, **dataclasses.asdict(row)} for row in found]
    return rows


def _retrieval_memory(settings: Settings) -> list[dict[str, Any]]:
    """Peak memory of `topk_retrieve`, forward and backward, with its inputs and gradients."""
    rows = []
    short = settings.scaling_lengths[0]
    for key_count, multiples in ((kernels.BYTE_KEYS, (4, 16, 64)), (None, (2, 8))):
        for length in (short * multiple for multiple in multiples):
            progress(f"scaling: retrieval memory at {length}")
            case = kernels.retrieval_case(1, length, mx.float32, key_count)
            (timing,) = interleave([Contender(functools.partial(kernels.make_job, case, None, True))], 1)
            rows.append(
                {"form": case.shape, "seq_len": length, "peak_memory_bytes": timing.peak_memory_bytes}
            )
    return rows
