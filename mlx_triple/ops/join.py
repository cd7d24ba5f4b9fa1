"""Many arrays as one vector. `mx.concatenate` takes a launch for each, and this takes one for 28."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from . import dispatch
from .launch import Kernel, constants
from .selfcheck import FusedOp, Probe, normal

# Metal binds 31 buffers at most.
SOURCES = 28
THREADS = 256
MAX_SIZE = 2**31 - THREADS

KERNEL = Kernel("join", ["starts", *(f"x{n}" for n in range(SOURCES))], ["joined"])


def join(arrays: Sequence[mx.array]) -> mx.array:
    """Every element of `arrays`, which are of one type, in order and in float32."""
    fits = sum(array.size for array in arrays) <= MAX_SIZE
    return (dispatch.choose(OP, arrays[0].dtype) if fits else plain)(arrays)


def plain(arrays: Sequence[mx.array]) -> mx.array:
    return mx.concatenate([array.flatten() for array in arrays]).astype(mx.float32)


def _launch(arrays: Sequence[mx.array]) -> mx.array:
    if len(arrays) > SOURCES:
        return _launch([_launch(arrays[start : start + SOURCES]) for start in range(0, len(arrays), SOURCES)])
    *starts, total = itertools.accumulate((array.size for array in arrays), initial=0)
    spare = [constants(dtype=arrays[0].dtype)] * (SOURCES - len(arrays))
    return KERNEL(
        inputs=[constants(*starts, *[total] * (32 - len(starts))), *arrays, *spare],
        template=[("T", arrays[0].dtype)],
        grid=(-(-total // THREADS) * THREADS, 1, 1),
        threadgroup=(THREADS, 1, 1),
        output_shapes=[(total,)],
        output_dtypes=[mx.float32],
    )[0]


@mx.custom_function
def _fused(arrays: Sequence[mx.array]) -> mx.array:
    return _launch(arrays)


@_fused.vjp
def _(arrays: Sequence[mx.array], cotangent: mx.array, _: Any) -> list[mx.array]:
    return split(cotangent.astype(arrays[0].dtype), [array.shape for array in arrays])


def split(vector: mx.array, shapes: Sequence[Sequence[int]]) -> list[mx.array]:
    """The inverse of `join`, as views."""
    *cuts, _ = itertools.accumulate(map(math.prod, shapes))
    parts = mx.split(vector, cuts) if cuts else [vector]
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _probe(dtype: mx.Dtype, shapes: Sequence[tuple[int, ...]]) -> Probe:
    arrays = [normal(shape, seed, dtype) for seed, shape in enumerate(shapes)]
    return Probe(f"{len(shapes)} arrays", lambda path, *given: path(list(given)), arrays)


OP = FusedOp(
    "join",
    kernels=(KERNEL,),
    fused=_fused,
    plain=plain,
    probes=lambda dtype: [_probe(dtype, [(5, 7), (1,), (2, 3), (9,), (2, 3, 4)] * 6)],
    typical=(mx.float32,),
    workload=lambda: _probe(mx.float32, [(384, 128), (128,)] * 20),
)
