"""Muon (Jordan et al., 2024): momentum, made orthogonal by a Newton-Schulz iteration.

MLX's own takes one matrix at a time, which is most of a small model's launches. Here all matrices of one
shape go through the iteration together.
"""

import math
from collections import defaultdict

import mlx.core as mx

# About the RMS of an AdamW update, so that one learning rate serves both.
UPDATE_RMS = 0.2
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def directions(
    gradients: dict[str, mx.array], moments: dict[str, dict[str, mx.array]], momentum: float
) -> dict[str, mx.array]:
    """Each matrix's update at a learning rate of 1. Advances the momentum `v` in its entry of `moments`."""
    by_shape: defaultdict[tuple[int, ...], dict[str, mx.array]] = defaultdict(dict)
    for name, gradient in gradients.items():
        velocity = moments[name]["v"] = momentum * moments[name]["v"] + (1 - momentum) * gradient
        ahead = (momentum * velocity + (1 - momentum) * gradient).flatten(1)
        ahead = ahead.T if _is_tall(gradient) else ahead
        by_shape[ahead.shape][name] = ahead

    found = {}
    for (_, columns), matrices in by_shape.items():
        stack = orthogonalise(mx.stack(list(matrices.values())))
        for name, matrix in zip(matrices, mx.split(stack, len(matrices)), strict=True):
            matrix = matrix.squeeze(0).T if _is_tall(gradients[name]) else matrix
            found[name] = matrix.reshape(gradients[name].shape) * (UPDATE_RMS * math.sqrt(columns))
    return found


def orthogonalise(x: mx.array) -> mx.array:
    """Bring the singular values of wide matrices (N, rows, columns) near 1."""
    a, b, c = _QUINTIC
    x = x / (mx.sqrt(x.square().sum((1, 2), keepdims=True)) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.swapaxes(1, 2)
        x = mx.addmm(x, mx.addmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x


def _is_tall(weight: mx.array) -> bool:
    return len(weight) ** 2 > weight.size
