"""The layer's small ops, on both paths, against their float64 definitions."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError, ops
from mlx_triple.ops import layer_naive, norm, norm_project, swiglu

from .scan_cases import as_numpy

TOLERANCE = {mx.float32: 2e-5, mx.bfloat16: 2e-2, mx.float16: 3e-3}


def draw(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [shape and mx.array(rng.standard_normal(shape, np.float32)).astype(dtype) for shape in shapes]


def check(function, naive, arrays, *, gradients=True):
    """Compares every output, and each gradient with finite differences along itself and at random."""
    given = [index for index, x in enumerate(arrays) if x is not None]
    exact, tolerance = [None if x is None else as_numpy(x) for x in arrays], TOLERANCE[arrays[0].dtype]

    def outputs(call, values):
        return [y for y in call(*values) if y is not None]

    def of_given(*values):
        return outputs(function, [dict(zip(given, values, strict=True)).get(i) for i in range(len(arrays))])

    expected = outputs(naive, exact)
    for found, wanted in zip(outputs(function, arrays), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, arrays[0].dtype)
        np.testing.assert_allclose(as_numpy(found), wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
    if not gradients:
        return
    rng = np.random.default_rng(1)
    pulls = [mx.array(rng.standard_normal(y.shape, np.float32)).astype(arrays[0].dtype) for y in expected]

    def loss(index, step):
        moved = [x + step if place == index else x for place, x in enumerate(exact)]
        return sum(map(np.vdot, outputs(naive, moved), map(as_numpy, pulls)))

    for index, gradient in zip(given, mx.vjp(of_given, [arrays[i] for i in given], pulls)[1], strict=True):
        assert (gradient.shape, gradient.dtype) == (arrays[index].shape, arrays[index].dtype)
        gradient = as_numpy(gradient)
        size = max(np.linalg.norm(gradient), 0.1)
        for direction in (gradient / size, rng.standard_normal(gradient.shape)):
            slope = (loss(index, 1e-6 * direction) - loss(index, -1e-6 * direction)) / 2e-6
            assert np.vdot(gradient, direction) == pytest.approx(slope, abs=tolerance * size)


def check_norm(dtype, shape, taps, *, resumed=False, mask=None, keep=False):
    batch, _, width = shape
    arrays = draw(
        dtype, shape, (width,), taps and (taps, width), (batch, taps - 1, width) if resumed else None
    )

    def naive(x, *rest):
        out, history = layer_naive.norm_conv(x, *rest, mask)
        return out, x, history if keep else None

    check(
        lambda *given: norm.norm_conv(*given, mask if mask is None else mx.array(mask), keep), naive, arrays
    )


@pytest.mark.parametrize("taps", [None, 3])
@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 2, 33), (3, 15, 7), (1, 16, 130), (2, 17, 5), (2, 50, 64)])
def test_norm_conv(path, shape, taps):
    check_norm(mx.float32, shape, taps)


@pytest.mark.parametrize(("dtype", "taps"), [(mx.bfloat16, 3), (mx.float16, 2), (mx.float32, norm.MAX_TAPS)])
def test_norm_conv_in_other_types_and_lengths(path, dtype, taps):
    check_norm(dtype, (2, 20, 40), taps)
    check_norm(dtype, (2, 3, 40), taps, resumed=True, keep=True)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 35])
def test_the_history_is_of_each_rows_last_real_tokens(path, tokens, resumed):
    steps = np.arange(tokens)
    mask = np.array([steps < end for end in (0, 1, 16, 17, tokens)] + [steps >= 3, steps % 3 == 1])
    for each in (mask, None):
        check_norm(mx.float32, (len(mask), tokens, 6), 3, resumed=resumed, mask=each, keep=True)


@pytest.mark.parametrize("taps", [None, 3])
def test_a_threadgroup_may_take_several_spans(kernels, monkeypatch, taps):
    monkeypatch.setattr(norm, "ENOUGH_GROUPS", 2)
    check_norm(mx.float32, (3, 35, 130), taps)


def test_a_row_of_zeros_stays_finite(path):
    x, gain, taps = draw(mx.float32, (1, 4, 8), (8,), (3, 8))
    gradient = mx.grad(lambda x: norm.norm_conv(x, gain, taps, None, None, False)[0].sum())(x * 0)
    assert mx.isfinite(gradient).all()


@pytest.mark.parametrize("taps", [1, norm.MAX_TAPS + 1])
def test_other_numbers_of_taps_take_the_plain_path(kernels, taps):
    x, gain, weights = draw(mx.float32, (2, 12, 4), (4,), (taps, 4))
    out, _, history = norm.norm_conv(x, gain, weights, None, None, True)
    expected, _ = layer_naive.norm_conv(*map(as_numpy, (x, gain, weights)), None, np.ones((2, 12), bool))
    np.testing.assert_allclose(out, expected, atol=1e-5)
    assert (history.shape, ops.backend()) == ((2, max(1, taps - 1), 4), "plain")


def test_a_history_of_another_batch_is_refused():
    x, gain, taps, history = draw(mx.float32, (2, 1, 4), (4,), (3, 4), (1, 2, 4))
    with pytest.raises(UserError, match="does not fit"):
        norm.norm_conv(x, gain, taps, history, None, True)
    with pytest.raises(UserError, match="does not fit"):
        norm_project.norm_project(x, gain, taps, history, taps, None)


@pytest.mark.parametrize(
    ("dtype", "shape", "hidden", "scale"),
    [
        (mx.float32, (1, 1, 3), 1, 1),
        (mx.float32, (2, 5, 8), 33, 1),
        (mx.float32, (3, 23, 8), 64, 1),
        (mx.float32, (3, 23, 8), 64, 40),
        (mx.bfloat16, (2, 5, 8), 33, 1),
    ],
)
def test_swiglu(path, dtype, shape, hidden, scale):
    x, up, gate = draw(dtype, shape, *[(hidden, shape[2])] * 2)
    check(lambda *a: [swiglu.swiglu(*a)], lambda *a: [layer_naive.swiglu(*a)], [x, up, gate * scale])


@pytest.mark.parametrize(
    ("dtype", "width", "taps", "gated"),
    [
        (mx.float32, 40, None, False),
        (mx.float32, 40, 3, True),
        (mx.bfloat16, 128, 3, True),
        (mx.float32, 1100, 2, False),
    ],
)
def test_norm_project(path, dtype, width, taps, gated):
    for batch, outputs, resumed in [(1, 5, False), (8, 32, True), (11, 35, True)]:
        conv = taps and (taps, width), (batch, taps - 1, width) if taps and resumed else None
        arrays = draw(dtype, (batch, 1, width), (width,), *conv, (outputs, width), gated and (outputs, width))
        arrays[-1] = arrays[-1] if gated else None
        check(norm_project.norm_project, layer_naive.norm_project, arrays, gradients=batch == 11)
