"""The rational sigmoid and tanh against float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.ops import activations

X = np.r_[np.linspace(-30, 30, 20001), -1e30, 1e30, -np.inf, np.inf].astype(np.float32)
TANH = np.tanh(X.astype(float))
SIGMOID = (1 + np.tanh(X.astype(float) / 2)) / 2


@pytest.mark.parametrize(
    ("function", "value", "slope"),
    [(activations.sigmoid, SIGMOID, SIGMOID * (1 - SIGMOID)), (activations.tanh, TANH, 1 - TANH**2)],
    ids=["sigmoid", "tanh"],
)
def test_values_and_slopes_are_right_to_rounding(function, value, slope):
    with mx.stream(mx.cpu):
        (y,), (dx,) = mx.vjp(function, [mx.array(X)], [mx.ones(X.shape)])
        np.testing.assert_allclose(y, value, rtol=0, atol=2e-7)
        np.testing.assert_allclose(dx, slope, rtol=0, atol=4e-7)
        assert function(mx.array(X).astype(mx.bfloat16)).dtype == mx.bfloat16
        assert mx.isnan(function(mx.full(X.shape, mx.nan))).all()


@pytest.mark.parametrize("width", [7, 150_000])
def test_log_softmax_counts_a_long_tail(width):
    logits = np.random.default_rng(0).normal(size=(2, width)).astype(np.float32)
    # The peak comes last: a float32 sum that began with it would absorb the tail, as that of MLX does.
    logits[0, -2:] = -np.inf, 22
    expected = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    pull = np.eye(2, width, 3, np.float32)
    (found,), (gradient,) = mx.vjp(activations.log_softmax, [mx.array(logits)], [mx.array(pull)])
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(gradient, pull - np.exp(expected), rtol=2e-5, atol=1e-12)
