"""RMSNorm with the causal depthwise convolution that may follow it, and that convolution's history."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from ..errors import UserError
from . import dispatch
from .launch import Kernel, constants
from .selfcheck import FusedOp, Probe, normal

EPSILON = 1e-5
MAX_TAPS = 8
# A threadgroup's tokens and threads.
SPAN = 16
GROUP = 128
# The backward pass keeps a sum for each threadgroup, so once there are this many each takes several spans.
ENOUGH_GROUPS = 256
MOST_ROUNDS = 4

FORWARD = Kernel(
    "norm_conv",
    ["sizes", "x", "gain", "taps", "history", "mask", "ends"],
    ["out", "new_history"],
    ["layer.h"],
    "FORWARD",
)
BACKWARD = Kernel(
    "norm_conv", ["sizes", "x", "gain", "taps", "d_out", "d_skip"], ["dx", "parts"], ["layer.h"], "BACKWARD"
)

Maybe = mx.array | None


def norm_conv(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, mask: Maybe, keep: bool
) -> tuple[mx.array, mx.array, Maybe]:
    """Normalise x (B, T, D) and, with `taps` (K, D), mix each channel with its K - 1 earlier values.

    `history` (B, K - 1, D) holds those of the first token, and `mask` (B, T) is False on padding. All floats
    have one type. Returns the result, x again and, if `keep`, the new history. A residual connection should
    start from that x: its gradient is then added within this op's backward pass.
    """
    if taps is None:
        history, mask, keep = None, None, False
    check_history(x, taps, history)
    path = dispatch.choose(OP, x.dtype, None if taps is None else len(taps)) if x.size else plain
    return path(x, gain, taps, history, mask, keep)


def check_history(x: mx.array, taps: Maybe, history: Maybe) -> None:
    if taps is not None and history is not None and history.shape != (len(x), _steps(taps), x.shape[2]):
        raise UserError(f"a cache of shape {history.shape} does not fit an input of shape {x.shape}")


def takes_taps(count: int | None) -> bool:
    return count is None or 2 <= count <= MAX_TAPS


def plain(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, mask: Maybe, keep: bool
) -> tuple[mx.array, mx.array, Maybe]:
    out = mx.fast.rms_norm(x, gain, EPSILON)
    if taps is not None:
        out, history = convolve(out, taps, history, mask)
    return out, x, history if keep else None


def convolve(x: mx.array, taps: mx.array, history: Maybe, mask: Maybe) -> tuple[mx.array, mx.array]:
    """The depthwise convolution alone, and its new history. The last tap is on the current token."""
    joined, history = with_history(x, _steps(taps), history, mask)
    # Indexing by an integer would be a gather, and its gradient a sort and a scatter.
    *earlier, current = mx.split(taps, len(taps))
    out = (x if mask is None else joined[:, _steps(taps) :]) * current
    for start, tap in enumerate(earlier):
        out = out + joined[:, start : start + x.shape[1]] * tap
    return out, history


def with_history(x: mx.array, steps: int, history: Maybe, mask: Maybe) -> tuple[mx.array, mx.array]:
    """x (B, T, F) behind the `steps` positions before it, and each row's last ones that are not padding.

    Padding becomes zero, as are the positions before a text.
    """
    if mask is not None:
        x = mx.where(mx.stop_gradient(mask)[:, :, None], x, 0)
    joined = mx.pad(x, [(0, 0), (steps, 0), (0, 0)]) if history is None else mx.concatenate([history, x], 1)
    if mask is None:
        return joined, mx.contiguous(joined[:, -steps:])
    return joined, mx.take_along_axis(joined, (_ends(mask) + mx.arange(steps))[:, :, None], axis=1)


def _steps(taps: mx.array) -> int:
    """A cache slot cannot be empty, so a single tap also keeps a position."""
    return max(1, len(taps) - 1)


def _ends(mask: mx.array) -> mx.array:
    return mx.stop_gradient(mx.max(mask * mx.arange(1, mask.shape[1] + 1), axis=1, keepdims=True))


def _fused(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, mask: Maybe, keep: bool
) -> tuple[mx.array, mx.array, Maybe]:
    if keep or history is not None or mask is not None:
        out, history = _with_cache(x, gain, taps, history, mask)
        return out, x, history if keep else None
    outputs: Any = _for_training(x, gain, *([] if taps is None else [taps]))
    return outputs[0], outputs[1], None


def _spans(x: mx.array) -> int:
    return len(x) * -(-x.shape[1] // SPAN)


def _geometry(x: mx.array, taps: Maybe, groups: int) -> dict[str, Any]:
    count = 0 if taps is None else len(taps)
    return {
        "template": [("T", x.dtype), ("TAPS", count), ("SPAN", SPAN), ("GROUP", GROUP)],
        "grid": (groups * GROUP, 1, 1),
        "threadgroup": (GROUP, 1, 1),
    }


def _forward(
    x: mx.array, gain: mx.array, taps: Maybe, history: Maybe, mask: Maybe, keep: bool = True
) -> list[mx.array]:
    batch, tokens, width = x.shape
    absent = constants(dtype=x.dtype)
    return FORWARD(
        inputs=[
            constants(tokens, width, mask is not None, history is not None, keep),
            *(absent if array is None else array.astype(x.dtype) for array in (x, gain, taps, history)),
            *((constants(dtype=mx.bool_), constants()) if mask is None else (mask, _ends(mask))),
        ],
        output_shapes=[x.shape, (batch, len(taps) - 1, width) if keep and taps is not None else (1,)],
        output_dtypes=[x.dtype, x.dtype],
        **_geometry(x, taps, _spans(x)),
    )


# Training has no cache, so a gradient through one is rare.
_with_cache = dispatch.with_plain_gradient(
    _forward, lambda x, gain, *conv: convolve(mx.fast.rms_norm(x, gain, EPSILON), *conv)
)


@mx.custom_function
def _for_training(x: mx.array, gain: mx.array, taps: Maybe = None) -> tuple[mx.array, mx.array]:
    return _forward(x, gain, taps, None, None, keep=False)[0], x


@_for_training.vjp
def _backward(primals: Any, cotangents: Any, _: Any) -> list[mx.array]:
    x, gain, *conv = primals
    taps = conv[0] if conv else None
    batch, tokens, width = x.shape
    rounds = min(max(_spans(x) // ENOUGH_GROUPS, 1), MOST_ROUNDS)
    groups = -(-_spans(x) // rounds)
    rows = 1 if taps is None else 1 + len(taps)
    dx, parts = BACKWARD(
        inputs=[
            *(constants(tokens, width, rounds, batch), x, gain, *(conv or [constants(dtype=x.dtype)])),
            *(cotangent.astype(x.dtype) for cotangent in cotangents),
        ],
        output_shapes=[x.shape, (groups, rows * width)],
        output_dtypes=[x.dtype, mx.float32],
        **_geometry(x, taps, groups),
    )
    sums = parts.sum(axis=0).astype(x.dtype)
    return [dx, sums] if taps is None else [dx, sums[:width], sums[width:].reshape(taps.shape)]


def _probe(dtype: mx.Dtype, count: int | None, shape: tuple[int, int, int], *, cached: bool = False) -> Probe:
    batch, tokens, width = shape
    shapes = [shape, (width,), *([(count, width), (batch, count - 1, width)] if count else [])]
    arrays = [normal(each, seed, dtype) for seed, each in enumerate(shapes[: 3 + cached])]
    mask = mx.arange(tokens) < tokens - 5 * mx.arange(batch)[:, None] if cached else None

    def call(path: Callable[..., Any], *given: mx.array) -> Any:
        return path(*(*given, None, None)[:4], mask, cached)

    name = f"{batch} × {tokens} tokens of width {width}" + ", from a cache" * cached
    return Probe(name, call, arrays, backward=not cached)


def _probes(dtype: mx.Dtype, count: int | None) -> Iterator[Probe]:
    for cached in (False, True) if count else (False,):
        yield _probe(dtype, count, (2, SPAN + 3, GROUP + 9), cached=cached)


OP = FusedOp(
    "norm_conv",
    kernels=(FORWARD, BACKWARD),
    fused=_fused,
    plain=plain,
    probes=_probes,
    supports=lambda dtype, count: takes_taps(count),
    typical=(mx.float32, 3),
    workload=functools.partial(_probe, mx.float32, 3, (8, 512, 128)),
)
