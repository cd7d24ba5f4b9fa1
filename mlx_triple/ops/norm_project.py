"""The start of a branch for a decoded token, in one launch: `norm_conv`, then a product or `swiglu`."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from . import dispatch, norm, swiglu
from .launch import Kernel, constants
from .norm import Maybe
from .selfcheck import FusedOp, Probe, normal

# The kernel reads the weights once for every few sequences. Larger batches are left to MLX's matrix product.
MAX_BATCH = 32
# A threadgroup holds up to MAX_ROWS sequences, in at most this many floats.
MAX_WIDTH = 4096
MAX_ROWS = 8
GROUP = 256
# Rows of weights that a simdgroup reads together.
LINES = 4

KERNEL = Kernel(
    "norm_project",
    ["sizes", "x", "gain", "taps", "history", "first_matrix", "gate_matrix"],
    ["out", "new_history"],
    ["layer.h"],
)


def suits(x: mx.array) -> bool:
    batch, tokens, width = x.shape
    return tokens == 1 and 0 < batch <= MAX_BATCH and width <= MAX_WIDTH


def norm_project(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, matrix: mx.array, gate: Maybe
) -> tuple[mx.array, Maybe]:
    """The result (B, 1, F) for an x that `suits` and weights (F, D), and the convolution's new history."""
    norm.check_history(x, taps, history)
    variant = (x.dtype, x.shape[2], None if taps is None else len(taps), gate is not None)
    out, *kept = dispatch.choose(OP, *variant)(x, gain, taps, history, matrix, gate)
    return out, kept[0] if kept else None


def _plain(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, matrix: mx.array, gate: Maybe
) -> list[mx.array]:
    u, _, history = norm.plain(x, gain, taps, history, None, keep=True)
    out = u @ matrix.T if gate is None else swiglu.plain(u, matrix, gate)
    return [out] if history is None else [out, history]


def _launch(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, matrix: mx.array, gate: Maybe
) -> list[mx.array]:
    batch, _, width = x.shape
    count, gated = 0 if taps is None else len(taps), gate is not None
    rows, columns = min(MAX_ROWS, MAX_WIDTH // width), GROUP // 32 * LINES // (1 + gated)
    sizes = {"WIDTH": width, "TAPS": count, "GATED": gated, "ROWS": rows, "LINES": LINES, "GROUP": GROUP}
    absent, arrays = constants(dtype=x.dtype), (x, gain, taps, history, matrix, gate)
    out, new_history = KERNEL(
        inputs=[
            constants(batch, len(matrix), history is not None),
            *(absent if array is None else array.astype(x.dtype) for array in arrays),
        ],
        template=[("T", x.dtype), *sizes.items()],
        grid=(-(-batch // rows) * -(-len(matrix) // columns) * GROUP, 1, 1),
        threadgroup=(GROUP, 1, 1),
        output_shapes=[(batch, 1, len(matrix)), (batch, count - 1, width) if count else (1,)],
        output_dtypes=[x.dtype, x.dtype],
    )
    return [out, new_history] if count else [out]


def _probe(batch: int, outputs: int, dtype: mx.Dtype, width: int, count: int | None, gated: bool) -> Probe:
    x, gain = normal((batch, 1, width), 0, dtype), normal((width,), 1, dtype)
    conv = [normal((count, width), 2, dtype), normal((batch, count - 1, width), 3, dtype)] if count else []
    weights = [(normal((outputs, width), 4 + i) / width**0.5).astype(dtype) for i in range(1 + gated)]

    def call(path: Callable[..., Any], x: mx.array) -> Any:
        return path(x, gain, *(conv or (None, None)), *(*weights, None)[:2])

    return Probe(f"{batch} tokens, width {width} to {outputs}, forward only", call, [x], backward=False)


_TYPICAL = (mx.float32, 128, 3, True)

OP = FusedOp(
    "norm_project",
    kernels=[KERNEL],
    fused=dispatch.with_plain_gradient(_launch, _plain),
    plain=_plain,
    probes=lambda *variant: [_probe(MAX_ROWS + 1, 37, *variant)],
    supports=lambda dtype, width, count, gated: norm.takes_taps(count),
    typical=_TYPICAL,
    workload=lambda: _probe(MAX_BATCH, 384, *_TYPICAL),
)
