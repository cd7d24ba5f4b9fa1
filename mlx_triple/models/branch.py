"""The two ends of a residual branch, each in as few launches as its modules allow.

The fused ops read weights directly, so they serve only stock modules of one type. Any other, such as a
quantized layer or an adapter, is simply called.
"""

import mlx.core as mx
import mlx.nn as nn

from ..ops import norm_project
from ..ops.norm import convolve, norm_conv
from ..ops.swiglu import activate, swiglu
from .cache import NO_STATE, State
from .layers import Dropout


def enter(
    x: mx.array,
    norm: nn.Module,
    first: nn.Module,
    gate: nn.Module | None = None,
    taps: mx.array | None = None,
    state: State = NO_STATE,
) -> tuple[mx.array, mx.array]:
    """`first(u)`, times `silu(gate(u))` if there is a gate, where u is `norm(x)` convolved with `taps`.

    Also returns x, for `leave`: the two gradients that meet there are then added within the norm's.
    """
    history = None if taps is None else state["conv"]
    stock_norm = type(norm) is nn.RMSNorm and all(
        a is None or a.dtype == x.dtype for a in (norm.weight, taps)
    )
    stock_layers = _is_stock(first, x) and (gate is None or _is_stock(gate, x))
    if stock_norm and stock_layers and state.mask is None and norm_project.suits(x):
        gate_weight = None if gate is None else gate.weight
        out, history = norm_project.norm_project(x, norm.weight, taps, history, first.weight, gate_weight)
    else:
        if stock_norm:
            u, x, history = norm_conv(x, norm.weight, taps, history, state.mask, state.kept)
        else:
            u, history = (norm(x), None) if taps is None else convolve(norm(x), taps, history, state.mask)
        if gate is None:
            out = first(u)
        elif stock_layers and u.dtype == x.dtype:
            out = swiglu(u, first.weight, gate.weight)
        else:
            out = activate(first(u), gate(u))
    if history is not None:
        state["conv"] = history
    return out, x


def leave(x: mx.array, last: nn.Module, hidden: mx.array, drop: Dropout) -> mx.array:
    """`x + drop(last(hidden))`."""
    if drop.key is None and _is_stock(last, x):
        # With a batch axis, the gradient would be one product a sequence, and their sum.
        return mx.addmm(x.flatten(0, 1), hidden.flatten(0, 1), last.weight.T).reshape(x.shape)
    return x + drop(last(hidden))


def _is_stock(layer: nn.Module, x: mx.array) -> bool:
    return type(layer) is nn.Linear and "bias" not in layer and layer.weight.dtype == x.dtype
