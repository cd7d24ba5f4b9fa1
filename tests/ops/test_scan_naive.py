"""The reference itself: a worked example, and its gradients against finite differences."""

import numpy as np
import pytest

from mlx_triple.ops.scan_naive import scan_loop

from .scan_cases import make_case


def test_worked_example():
    # a = b = l = r = 1/2 and both gates are 1/2, so s is 1/4, 3/8, 7/16 and P is 0, 1/16, 1/8.
    x = np.tile([np.arctanh(0.5)] * 4 + [0, 0], (1, 3, 1, 1))
    state = [np.zeros((1, 1, 1)), np.zeros((1, 1, 1, 1))]
    (y, s, pairs), _ = scan_loop(x, np.zeros((1, 2)), state, np.ones((1, 3), bool))
    np.testing.assert_allclose([*y.ravel(), s.item(), pairs.item()], [0, 1 / 64, 1 / 32, 7 / 16, 1 / 8])


@pytest.mark.parametrize("slots", [None, 3])
def test_gradients_match_finite_differences(slots):
    case = make_case(2, slots, 6, batch=1, heads=2)
    arrays = [part.astype(np.float64) for part in (case.x, case.bias, *case.state)]
    mask = np.array([[True, True, False, True, True, True]])
    outputs, backward = scan_loop(*arrays[:2], arrays[2:], mask, slots)
    rng = np.random.default_rng(0)
    cotangents = [rng.standard_normal(part.shape) for part in outputs]

    def loss(index, step):
        moved = [part + step if place == index else part for place, part in enumerate(arrays)]
        return sum(map(np.vdot, scan_loop(*moved[:2], moved[2:], mask, slots)[0], cotangents))

    for index, gradient in enumerate(backward(cotangents)):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        difference = (loss(index, step) - loss(index, -step)) / 2
        assert difference == pytest.approx(np.vdot(gradient, step), rel=1e-6)
