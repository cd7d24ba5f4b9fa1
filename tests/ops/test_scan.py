"""Both scans, as kernels and on the plain path, against a float64 loop.

Each state size is six more kernels to compile, so most cases share one size for each scan.
"""

import os

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.ops import dispatch, scan_kernel, scan_plain

from .scan_cases import as_numpy, assert_close, check, make_case, reference

# (state size, slots). Both leave lanes spare, and the slot memories span two blocks.
SIZES = {"triple": (5, None), "slot": (12, 8)}


@pytest.fixture(params=["kernel", "plain"])
def path(request):
    if request.param == "kernel":
        request.getfixturevalue("kernels")
        yield request.param
    else:
        with dispatch.force("plain"):
            yield request.param


@pytest.fixture(params=SIZES)
def sizes(request, path):
    return SIZES[request.param]


def _several_chunks(sizes):
    return scan_kernel.longest_chunk(*sizes) + 7


def _same_bits(left, right):
    return all(mx.array_equal(a, b) for a, b in zip(left, right, strict=True))


def test_lengths_around_tiles_and_chunks(sizes):
    longest = scan_kernel.longest_chunk(*sizes)
    edges = [scan_kernel.TILE, scan_plain.CHUNK, longest, longest + 16]
    for tokens in [1, *(edge + step for edge in edges for step in (-1, 0, 1))]:
        check(make_case(*sizes, tokens, batch=1, heads=2))


@pytest.mark.parametrize("tokens", [128, 129, 273, 513, 2049])
def test_lengths_around_the_carry_and_the_longer_chunks(sizes, tokens):
    check(make_case(*sizes, tokens, batch=1, heads=1))


@pytest.mark.parametrize(("size", "slots"), [(1, None), (1, 2)])
def test_65536_tokens(kernels, size, slots):
    """Both paths in one test, because the loop takes most of the time."""
    case = make_case(size, slots, 65536, batch=1, heads=1)
    case.bias[:, :2] = [3, 5]
    expected = reference(case)
    check(case, expected)
    with dispatch.force("plain"):
        check(case, expected)


def test_one_token_of_one_head(sizes):
    check(make_case(*sizes, 1, batch=1, heads=1))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("state", [False, True])
def test_optional_arguments(sizes, bias, state):
    for tokens in (1, 6, _several_chunks(sizes)):
        check(make_case(*sizes, tokens, bias=bias, state=state))


@pytest.mark.parametrize("logits", [(-30, 30), (30,), (-30,), (-np.inf, 3), (-200, 3, np.inf)], ids=str)
def test_saturated_gates(sizes, logits):
    """A logit of -200 or -inf is a gate of exactly 0."""
    case = make_case(*sizes, _several_chunks(sizes), batch=1, bias=False)
    gates = case.x[..., 4 * case.size : 4 * case.size + 2]
    gates[:] = np.random.default_rng(2).choice(logits, gates.shape)
    check(case)


def test_saturated_vectors_and_slots(sizes):
    case = make_case(*sizes, _several_chunks(sizes), batch=1)
    extreme = np.random.default_rng(3).random(case.x.shape) < 0.3
    extreme[..., 4 * case.size : 4 * case.size + 2] = False
    case.x = np.where(extreme, 100 * np.sign(case.x), case.x)
    check(case)


@pytest.mark.parametrize("tokens", [1, 10, 100])
def test_padding_is_ignored_whatever_it_holds(sizes, tokens):
    case = make_case(*sizes, tokens, batch=5, heads=2)
    place = np.arange(tokens)
    holes = np.random.default_rng(4).random(tokens) < 0.6
    case.mask = np.stack([place < 0, place >= 0, place < tokens // 3, place >= tokens // 2, holes])
    case.x[~case.mask] = np.resize([np.nan, np.inf, -1e30], case.x.shape[-1])
    (y, *final), (dx, *_) = check(case)
    assert not as_numpy(y)[~case.mask].any()
    assert not as_numpy(dx)[~case.mask].any()
    assert _same_bits([part[0] for part in final], [mx.array(part[0]) for part in case.state])


@pytest.mark.parametrize(
    ("size", "slots", "dtype"),
    [(16, None, mx.bfloat16), (16, 8, mx.bfloat16), (5, None, mx.float16)],
    ids=str,
)
def test_half_precision_rounds_once(path, size, slots, dtype):
    for tokens in (1, 100):
        check(make_case(size, slots, tokens, dtype=dtype))


def _swept_sizes():
    """Each way of packing teams into a threadgroup, or with MLX_TRIPLE_SWEEP=1 every size."""
    chosen = [(1, None), (24, None), (64, None), (1, 2), (64, 11)]
    every = [(size, slots) for size in range(1, 65) for slots in (None, 8, 1 + size % 16)]
    return list(dict.fromkeys(chosen + every)) if os.environ.get("MLX_TRIPLE_SWEEP") == "1" else chosen


@pytest.mark.parametrize(("size", "slots"), _swept_sizes())
def test_state_sizes(path, size, slots):
    check(make_case(size, slots, _several_chunks((size, slots)), batch=1, heads=2))


@pytest.mark.parametrize("seed", range(6))
def test_random_calls(sizes, seed):
    rng = np.random.default_rng(seed)
    batch, heads, tokens = (int(rng.integers(1, top)) for top in (4, 5, 150))
    bias, state, padded = rng.random(3) < 0.6
    case = make_case(*sizes, tokens, batch=batch, heads=heads, bias=bias, state=state, seed=seed)
    case.x *= rng.choice([0.1, 1.0, 4.0])
    case.mask = rng.random((batch, tokens)) < rng.random() if padded else None
    check(case)


@pytest.mark.parametrize("seed", range(2))
def test_any_split_gives_the_same_result(sizes, seed):
    case = make_case(*sizes, 120, batch=1, seed=seed)
    x, bias, *state = case.arrays()
    pieces = []
    for piece in mx.split(x, sorted(np.random.default_rng(seed).integers(0, 121, 3).tolist()), axis=1):
        y, *state = case.call(piece, bias, *state)
        pieces.append(y)
    for found, whole in zip([mx.concatenate(pieces, axis=1), *state], case.run(), strict=True):
        assert_close("a split result", found, as_numpy(whole))


def test_a_token_moves_nothing_before_it_or_in_another_row(sizes):
    case = make_case(*sizes, 90, heads=1)
    before = case.run()[0]
    case.x[0, 41] += 1
    after = case.run()[0]
    assert _same_bits([before[0, :41], before[1]], [after[0, :41], after[1]])
    assert not mx.array_equal(before[0, 50], after[0, 50])


@pytest.mark.parametrize("scan", SIZES)
def test_a_kernel_gives_a_row_the_same_bits_alone(kernels, scan):
    case = make_case(*SIZES[scan], 90, batch=3)
    x, bias, *state = case.arrays()
    alone = case.call(x[1:2], bias, *(part[1:2] for part in state))
    assert _same_bits(alone, [part[1:2] for part in case.run()])


@pytest.mark.parametrize("shift", [-4, 0, 6])
def test_small_inputs_keep_their_relative_accuracy(sizes, shift):
    """As at initialisation, where every result is far below the usual tolerance's floor."""
    case = make_case(*sizes, 200, batch=1, state=False)
    case.x *= 0.01
    case.bias[:, :2] = shift
    check(case, smallest_scale=0, tolerance=1e-4)


def test_strided_input_and_a_loss_on_y_alone(sizes):
    """As a model calls it: the final state gets no cotangent, and the cotangent of y is a broadcast."""
    case = make_case(*sizes, _several_chunks(sizes), state=False)
    x, bias = case.arrays()
    outputs = case.run()
    cotangents = [mx.ones_like(outputs[0]), *map(mx.zeros_like, outputs[1:])]
    expected = mx.vjp(case.call, [x, bias], cotangents)[1]
    loss = mx.checkpoint(lambda heads_first, bias: case.call(heads_first.swapaxes(1, 2), bias)[0].sum())
    dx, dbias = mx.grad(loss, (0, 1))(mx.contiguous(x.swapaxes(1, 2)), bias)
    assert_close("dx", dx.swapaxes(1, 2), as_numpy(expected[0]))
    assert_close("dbias", dbias, as_numpy(expected[1]))
