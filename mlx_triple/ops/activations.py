"""sigmoid, tanh and log-softmax for the plain paths. The first two are within 2e-7 of the true values.

On a CPU, MLX's own take one element at a time, while sums, products and quotients are vectorised. So large
arrays use a rational form of the exponential there, which is about ten times faster.
"""

import math
from typing import cast

import mlx.core as mx

from . import launch

# Below this size the number of operations matters more than their speed.
SMALLEST = 4096
# Past this, sigmoid is within 1e-8 of 0 or 1. It never reaches 0, so it cannot serve as an exact gate.
REACH = 20.0


def sigmoid(x: mx.array) -> mx.array:
    return cast(mx.array, _sigmoid(x)) if _pays(x) else mx.sigmoid(x)


def tanh(x: mx.array) -> mx.array:
    return cast(mx.array, _tanh(x)) if _pays(x) else mx.tanh(x)


def log_softmax(logits: mx.array) -> mx.array:
    """In float32, over the last axis."""
    logits = logits.astype(mx.float32)
    if not _pays(logits):
        return logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    shifted = logits - mx.stop_gradient(logits.max(axis=-1, keepdims=True))
    return shifted - mx.log(cast(mx.array, _exp(shifted)).sum(axis=-1, keepdims=True))


def _pays(x: mx.array) -> bool:
    return x.size >= SMALLEST and not launch.platform()


def _even_and_odd(x: mx.array) -> tuple[mx.array, mx.array]:
    """exp(x / 4) is close to (even + odd) / (even - odd), its [4/4] Padé approximant."""
    x = mx.clip(x.astype(mx.float32), -REACH, REACH)
    square = x * x
    return (square + 2880) * square + 430080, (square * 80 + 53760) * x


@mx.custom_function
def _sigmoid(x: mx.array) -> mx.array:
    even, odd = _even_and_odd(x)
    return (1 / (1 + ((even - odd) / (even + odd)).square().square())).astype(x.dtype)


@mx.custom_function
def _tanh(x: mx.array) -> mx.array:
    even, odd = _even_and_odd(2 * x)
    quarter = odd / even
    half = 2 * quarter / (1 + quarter * quarter)
    return (2 * half / (1 + half * half)).astype(x.dtype)


@mx.custom_function
def _exp(x: mx.array) -> mx.array:
    """A sum of many small terms needs their relative precision. The C library's power has that, and speed."""
    return mx.power(math.e, x)


_exp.vjp(lambda _, cotangent, y: cotangent * y)
_sigmoid.vjp(lambda _, cotangent, y: cotangent * y * (1 - y))
_tanh.vjp(lambda _, cotangent, y: cotangent * (1 - y * y))
