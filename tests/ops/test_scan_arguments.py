"""What the scans accept and refuse."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.errors import UserError
from mlx_triple.ops import slot_scan, triple_scan

from .scan_cases import make_case

X = mx.zeros((2, 3, 4, 22))
S, P = mx.zeros((2, 4, 5)), mx.zeros((2, 4, 5, 5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[0]}, r"x must be .* got float32 of shape \(3, 4, 22\)"),
        ({"x": X[..., :21]}, r"4 \* state size \+ 2"),
        ({"x": X[..., :2]}, r"4 \* state size \+ 2"),
        ({"x": X.astype(mx.int32)}, "got int32"),
        ({"x": np.zeros(X.shape)}, "ndarray, which is not an MLX array"),
        ({"gate_bias": mx.zeros(2)}, r"gate_bias must be .* of shape \(4, 2\)"),
        ({"mask": mx.ones((2, 3))}, "mask must be bool"),
        ({"mask": mx.ones((1, 3), mx.bool_)}, r"mask must be bool of shape \(2, 3\)"),
        ({"state": S}, "state must be 2 arrays"),
        ({"state": [S]}, "state must be 2 arrays"),
        ({"state": [S, None]}, r"state\[1\] must be"),
        ({"state": [S[:1], P]}, r"state\[0\] must be .* of shape \(2, 4, 5\)"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        triple_scan(**{"x": X, **arguments})


@pytest.mark.parametrize("slots", [0, -4, 4.0, True, None])
def test_slots_must_be_a_positive_integer(slots):
    with pytest.raises(UserError, match="slots must be a positive integer"):
        slot_scan(X, slots=slots)


def test_the_width_must_fit_the_slots():
    with pytest.raises(UserError, match=r"slot_scan: .* 4 \* state size \+ 5"):
        slot_scan(X, slots=3)


def test_no_tokens_return_the_state():
    y, state = triple_scan(X[:, :0], state=[S + 1, P + 2])
    assert y.shape == (2, 0, 4, 5)
    assert [part.mean().item() for part in state] == [1, 2]
    y, state = slot_scan(X[:, :0])
    assert [part.shape for part in (y, *state)] == [(2, 0, 4, 8), (2, 4, 3), (2, 4, 8, 3), (2, 4, 8, 3)]


def test_a_half_precision_bias_and_state_keep_their_type_in_gradients():
    case = make_case(5, None, 3)
    x, *rest = case.arrays()
    rest = [part.astype(mx.bfloat16) for part in rest]
    assert [part.dtype for part in case.call(x, *rest)] == [mx.float32] * 3
    gradients = mx.grad(lambda rest: case.call(x, *rest)[0].sum())(rest)
    assert [part.dtype for part in gradients] == [mx.bfloat16] * 3


def test_the_example_in_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "kernels.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["dx"].shape == names["x"].shape
    assert mx.allclose(names["step"], names["y"][:, -1:], atol=1e-5)
