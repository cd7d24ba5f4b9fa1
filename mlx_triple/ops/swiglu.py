"""The first half of a gated feed-forward network: one product for both inputs, then SwiGLU."""

from typing import Any, cast

import mlx.core as mx

from . import dispatch
from .activations import sigmoid
from .launch import Kernel, constants
from .selfcheck import FusedOp, Probe, normal

# A simdgroup takes a row.
LANES = 32
ROWS = 4

FORWARD = Kernel("swiglu", ["sizes", "both"], ["hidden"], ["layer.h"], "FORWARD")
BACKWARD = Kernel("swiglu", ["sizes", "both", "d_hidden"], ["d_both"], ["layer.h"], "BACKWARD")


def swiglu(x: mx.array, up: mx.array, gate: mx.array) -> mx.array:
    """(x upᵀ) ⊙ silu(x gateᵀ), for x (..., D) and weights (F, D) of the same type."""
    return (dispatch.choose(OP, x.dtype) if x.size else plain)(x, up, gate)


def plain(x: mx.array, up: mx.array, gate: mx.array) -> mx.array:
    return activate(x @ up.T, x @ gate.T)


@mx.compile
def activate(up: mx.array, gate: mx.array) -> mx.array:
    return up * (gate * sigmoid(gate))


def _fused(x: mx.array, up: mx.array, gate: mx.array) -> mx.array:
    # The weights are stored apart. Joining them moves far less than a second pass over x and its gradient.
    return cast(mx.array, _activate_halves(x @ mx.concatenate([up, gate]).T))


def _launch(kernel: Kernel, both: mx.array, *more: mx.array, width: int) -> mx.array:
    rows = both.size // both.shape[-1]
    return kernel(
        inputs=[constants(rows, both.shape[-1] // 2), both, *more],
        template=[("T", both.dtype)],
        grid=(-(-rows // ROWS) * ROWS * LANES, 1, 1),
        threadgroup=(ROWS * LANES, 1, 1),
        output_shapes=[(*both.shape[:-1], width)],
        output_dtypes=[both.dtype],
    )[0]


@mx.custom_function
def _activate_halves(both: mx.array) -> mx.array:
    return _launch(FORWARD, both, width=both.shape[-1] // 2)


@_activate_halves.vjp
def _backward(both: mx.array, cotangent: mx.array, _: Any) -> mx.array:
    return _launch(BACKWARD, both, cotangent.astype(both.dtype), width=both.shape[-1])


def _probe(dtype: mx.Dtype, rows: int, width: int, hidden: int) -> Probe:
    weights = [(normal((hidden, width), seed) * 2 / width**0.5).astype(dtype) for seed in (1, 2)]
    arrays = [normal((rows, width), 0, dtype), *weights]
    return Probe(f"{rows} tokens, width {width} to {hidden}", lambda path, *given: path(*given), arrays)


OP = FusedOp(
    "swiglu",
    kernels=(FORWARD, BACKWARD),
    fused=_fused,
    plain=plain,
    probes=lambda dtype: [_probe(dtype, ROWS + 3, 16, LANES + 9)],
    typical=(mx.float32,),
    workload=lambda: _probe(mx.float32, 4096, 128, 384),
)
