"""The two recurrences: their public signatures, argument checks and choice of implementation."""

from collections.abc import Sequence

import mlx.core as mx

from ..errors import UserError
from . import dispatch, scan_kernel, scan_plain, scan_probes
from .scan_kernel import MAX_SLOTS, MAX_STATE, gate_count, state_shapes
from .selfcheck import FusedOp

FLOATS = (mx.float32, mx.bfloat16, mx.float16)

TRIPLE_SCAN = FusedOp(
    "triple_scan",
    kernels=scan_kernel.TRIPLE,
    fused=scan_kernel.scan,
    plain=scan_plain.triple_scan,
    probes=scan_probes.probes,
    supports=lambda dtype, bias_dtype, size: size <= MAX_STATE,
    typical=(mx.float32, mx.float32, 16),
    workload=lambda: scan_probes.workload(16),
)
SLOT_SCAN = FusedOp(
    "slot_scan",
    kernels=scan_kernel.SLOT,
    fused=scan_kernel.scan,
    plain=scan_plain.slot_scan,
    probes=scan_probes.probes,
    supports=lambda dtype, bias_dtype, size, slots: size <= MAX_STATE and slots <= MAX_SLOTS,
    typical=(mx.float32, mx.float32, 16, 8),
    workload=lambda: scan_probes.workload(16, 8),
)


def triple_scan(
    x: mx.array,
    gate_bias: mx.array | None = None,
    state: Sequence[mx.array] | None = None,
    mask: mx.array | None = None,
) -> tuple[mx.array, tuple[mx.array, ...]]:
    """Run the triple recurrence over time, for each head:

        P ← γ P + (1 - γ) s ⊗ b        s ← λ s + (1 - λ) a        y = r ⊙ (lᵀ P)

    Args:
        x: (B, T, H, 4S + 2), float32, bfloat16 or float16: [a | b | l | r] before their tanh, then the
            logits of λ and γ.
        gate_bias: (H, 2), added to the logits.
        state: s (B, H, S) and P (B, H, S, S), as an earlier call returned them. Zeros by default.
        mask: (B, T) bool. False marks padding, where the state is held exactly and y is 0.

    Returns y (B, T, H, S) in the type of x, and the final (s, P) in float32. Both are differentiable in x,
    gate_bias and state.
    """
    return _scan(TRIPLE_SCAN, x, gate_bias, state, mask, None)


def slot_scan(
    x: mx.array,
    gate_bias: mx.array | None = None,
    state: Sequence[mx.array] | None = None,
    mask: mx.array | None = None,
    *,
    slots: int = 8,
) -> tuple[mx.array, tuple[mx.array, ...]]:
    """`triple_scan` with two memories of M = `slots` rows in place of P, written through a softmax g:

        L ← γ L + (1 - γ) g ⊗ s        R ← γ R + (1 - γ) g ⊗ b        y = (L l) ⊙ (R r)

    x (B, T, H, 4S + 2 + M) ends with the M logits of g, and gate_bias is (H, 2 + M). The state is
    s (B, H, S), L (B, H, M, S) and R (B, H, M, S). Returns y (B, T, H, M) and the final state.
    """
    if isinstance(slots, bool) or not isinstance(slots, int) or slots < 1:
        raise UserError(f"slot_scan: slots must be a positive integer; got {slots!r}")
    return _scan(SLOT_SCAN, x, gate_bias, state, mask, slots)


def _scan(
    op: FusedOp,
    x: mx.array,
    gate_bias: mx.array | None,
    state: Sequence[mx.array] | None,
    mask: mx.array | None,
    slots: int | None,
) -> tuple[mx.array, tuple[mx.array, ...]]:
    gates = gate_count(slots)
    size = _state_size(op, x, gates)
    batch, tokens, heads, _ = x.shape
    shapes = [(batch, heads, *part) for part in state_shapes(size, slots)]
    if gate_bias is not None:
        _check(op, "gate_bias", gate_bias, (heads, gates), FLOATS)
    if mask is not None:
        _check(op, "mask", mask, (batch, tokens), (mx.bool_,))
    if state is not None:
        if not isinstance(state, Sequence) or len(state) != len(shapes):
            raise UserError(f"{op.name}: state must be {len(shapes)} arrays, as an earlier call returned it")
        for index, (part, shape) in enumerate(zip(state, shapes, strict=True)):
            _check(op, f"state[{index}]", part, shape, FLOATS)
        state = tuple(part.astype(mx.float32) for part in state)
    if not x.size:
        return mx.zeros((batch, tokens, heads, slots or size), x.dtype), state or tuple(map(mx.zeros, shapes))
    options = () if slots is None else (slots,)
    bias_dtype = mx.float32 if gate_bias is None else gate_bias.dtype
    return dispatch.choose(op, x.dtype, bias_dtype, size, *options)(x, gate_bias, state, mask, *options)


def _state_size(op: FusedOp, x: mx.array, gates: int) -> int:
    if isinstance(x, mx.array) and x.ndim == 4 and x.dtype in FLOATS:
        size, rest = divmod(x.shape[3] - gates, 4)
        if size >= 1 and not rest:
            return size
    raise UserError(
        f"{op.name}: x must be {_names(FLOATS)} of shape (batch, tokens, heads, 4 * state size + {gates}); "
        f"got {_describe(x)}"
    )


def _check(op: FusedOp, name: str, array: object, shape: tuple[int, ...], dtypes: Sequence[mx.Dtype]) -> None:
    if not isinstance(array, mx.array) or array.shape != shape or array.dtype not in dtypes:
        raise UserError(
            f"{op.name}: {name} must be {_names(dtypes)} of shape {shape}; got {_describe(array)}"
        )


def _names(dtypes: Sequence[mx.Dtype]) -> str:
    return " or ".join(str(dtype).rpartition(".")[2] for dtype in dtypes)


def _describe(value: object) -> str:
    if isinstance(value, mx.array):
        return f"{_names([value.dtype])} of shape {value.shape}"
    return f"{type(value).__name__}, which is not an MLX array"
