"""Both paths of `topk_retrieve` against the float64 loop: the result, the memory and every gradient."""

import dataclasses
import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.ops import dispatch, empty_memory, retrieve_kernel, retrieve_naive, topk_retrieve

CHUNK = retrieve_kernel.CHUNK_UNIT
TOLERANCE = {mx.float32: 2e-5, mx.bfloat16: 1e-2}


@pytest.fixture(params=["kernel", "plain"])
def path(request):
    if request.param == "kernel":
        request.getfixturevalue("kernels")
        yield
        assert dispatch.backend() != "plain"
    else:
        with dispatch.force("plain"):
            yield


@dataclasses.dataclass
class Case:
    """Tables and ids. With `by_id` false the op gets a key and a value for each entry instead."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    key_ids: np.ndarray
    value_ids: np.ndarray
    d_out: np.ndarray
    k: int
    by_id: bool
    mask: np.ndarray | None = None
    dtype: mx.Dtype = mx.float32


def make_case(batch, length, key_count=11, *, width=6, value_width=5, k=3, seed=0):
    """Numbers are multiples of 1/8: exact in bfloat16, and different keys often tie exactly."""
    rng = np.random.default_rng(seed)
    by_id = key_count is not None
    if by_id:
        key_ids = (rng.random((batch, length)) ** 2 * key_count).astype(int)
        value_count = key_count + 2
        value_ids = rng.integers(value_count, size=(batch, length))
    else:
        key_count = value_count = batch * length
        key_ids = value_ids = np.arange(key_count).reshape(batch, length)
    shapes = [(batch, length, width), (key_count, width), (value_count, value_width)]
    queries, keys, values = (np.round(rng.normal(size=shape) * 4) / 8 for shape in shapes)
    d_out = rng.choice([-1, -0.5, 0.25, 0.5, 1], (batch, length, value_width))
    return Case(queries, keys, values, key_ids, value_ids, d_out, k, by_id)


def run(case, cuts=None):
    """The result, the three gradients and the memory. With `cuts`, the pieces pass through a memory."""
    batch, length = case.key_ids.shape

    def loss(queries, keys, values):
        if not case.by_id:
            keys, values = (mx.unflatten(table, 0, (batch, length)) for table in (keys, values))
        memory = None if cuts is None else empty_memory(batch, len(keys), case.k)
        pieces = []
        for start, stop in itertools.pairwise([0, *(cuts or []), length]):
            given = {"mask": case.mask}
            if case.by_id:
                given |= {"key_ids": case.key_ids, "value_ids": case.value_ids}
            given = {name: mx.array(x[:, start:stop]) for name, x in given.items() if x is not None}
            out, memory = topk_retrieve(queries[:, start:stop], keys, values, case.k, memory=memory, **given)
            pieces.append(out)
        out = mx.concatenate(pieces, axis=1)
        return (out * mx.array(case.d_out)).sum(), out, memory

    arrays = [mx.array(x).astype(case.dtype) for x in (case.queries, case.keys, case.values)]
    (_, out, memory), gradients = mx.value_and_grad(loss, argnums=(0, 1, 2))(*arrays)
    assert all(x.dtype == case.dtype for x in (out, *gradients))
    return [np.array(x.astype(mx.float32)) for x in (out, *gradients)], memory


def check(case, cuts=None):
    found, memory = run(case, cuts)
    mask = np.ones(case.key_ids.shape, bool) if case.mask is None else case.mask
    entries = (case.key_ids, case.value_ids, mask)
    expected = retrieve_naive.retrieve(case.queries, case.keys, case.values, case.k, *entries, case.d_out)
    found[0] *= case.d_out.any(axis=2, keepdims=True)
    for name, got, want in zip(("out", "d_queries", "d_keys", "d_values"), found, expected, strict=True):
        bound = TOLERANCE[case.dtype] * max(np.abs(want).max(), 1)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=name, equal_nan=False)
    if cuts is None:
        assert memory is None
    else:
        ranks, ids = retrieve_naive.final_memory(len(case.keys), case.k, *entries)
        np.testing.assert_array_equal(retrieve_naive.in_rank_order(np.array(memory[0])), ranks)
        np.testing.assert_array_equal(np.array(memory[1]), ids)


@pytest.mark.parametrize("key_count", [None, 11])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (8, 2), (2, 31), (2, 32), (2, 33)])
def test_short_sequences(path, batch, length, key_count):
    check(make_case(batch, length, key_count))


@pytest.mark.parametrize("length", [CHUNK - 1, CHUNK, CHUNK + 1])
def test_lengths_around_a_chunk(path, length):
    check(make_case(2, length), cuts=[])
    check(make_case(1, CHUNK + length))


def test_many_more_keys_than_steps(path):
    case = make_case(2, 20, 700)
    case.key_ids[:, 10:] = case.key_ids[:, :10]
    check(case)
    check(case, cuts=[9, 10])


def test_chunks_that_grow_with_the_table(path):
    check(make_case(1, 3 * CHUNK + 5, 4 * CHUNK + 1), cuts=[7])


def test_a_very_long_sequence(path):
    case = make_case(1, 65_536, 5)
    case.key_ids[:, 10:][case.key_ids[:, 10:] == 4] = 0
    case.key_ids[0, 3] = 4
    case.d_out[:, np.arange(65_536) % 1021 != 65_535 % 1021] = 0
    check(case)


def test_bfloat16_at_the_models_sizes(path):
    case = make_case(2, CHUNK + 30, 20, width=64, value_width=160, k=8)
    case.dtype = mx.bfloat16
    check(case)
    check(case, cuts=[CHUNK + 29])


@pytest.mark.parametrize(("width", "k"), [(1, 1), (retrieve_kernel.MAX_WIDTH, retrieve_kernel.MAX_K)])
def test_smallest_and_largest_sizes(path, width, k):
    check(make_case(8, 24, 9, width=width, k=k), cuts=[11, 12])


@pytest.mark.parametrize("key_count", [None, 11])
def test_scores_that_are_not_round_numbers(path, key_count):
    case = make_case(2, 150, key_count)
    rng = np.random.default_rng(1)
    case.queries, case.keys = (rng.normal(size=x.shape).astype(np.float32) for x in (case.queries, case.keys))
    check(case)


@pytest.mark.parametrize("key_count", [None, 11])
def test_when_all_scores_tie_the_latest_entries_win(path, key_count):
    case = make_case(2, 150, key_count)
    case.keys[:] = case.keys[0]
    check(case)
    (out, *_), _ = run(case)
    np.testing.assert_allclose(out[:, -1], case.values[case.value_ids[:, -3:]].mean(axis=1), atol=1e-6)


def test_huge_scores_do_not_overflow(path):
    case = make_case(2, 40)
    case.queries *= 64
    check(case)


def test_one_id_that_takes_every_choice(path):
    case = make_case(2, 200)
    case.key_ids[:], case.value_ids[:] = 7, 2
    check(case)


def test_fewer_than_k_entries_and_none_at_all(path):
    case = make_case(8, 12)
    case.key_ids[0] = -1
    case.key_ids[1, :-2] = -1
    case.key_ids[2, 1:] = -1
    check(case)
    check(case, cuts=[1, 2, 11])


@pytest.mark.parametrize(("key_count", "cuts"), [(None, None), (11, None), (11, [3, 140, 141])])
def test_padding_writes_and_reads_nothing_whatever_it_holds(path, key_count, cuts):
    case = make_case(4, 150, key_count)
    steps = np.arange(150)
    case.mask = np.stack([steps < 100, steps >= 141, steps % 3 > 0, steps < 0])
    case.queries[~case.mask] = np.nan
    if key_count is None:
        case.keys[~case.mask.flatten()] = case.values[~case.mask.flatten()] = 1e30
    check(case, cuts)


@pytest.mark.parametrize("batch", [1, 8])
def test_decoding_step_by_step(path, batch):
    check(make_case(batch, 9, 3), cuts=list(range(1, 9)))


@pytest.mark.parametrize("seed", range(8))
def test_any_split_of_any_sequence(path, seed):
    rng = np.random.default_rng(seed)
    length = int(rng.integers(30, 200))
    case = make_case(2, length, int(rng.choice([3, 17, 70])), seed=seed)
    case.key_ids[rng.random((2, length)) < 0.1] = -1
    case.mask = rng.random((2, length)) < 0.8
    step = int(rng.integers(8, length - 9))
    check(case, cuts=sorted({step, step + 1, int(rng.integers(1, length))}))


def test_a_nan_query_gives_nan_and_not_zero(path):
    case = make_case(2, 20)
    case.queries[1, 10, 0] = np.nan
    (out, *_), _ = run(case)
    assert np.isnan(out[1, 10]).all()
    assert np.isnan(out).sum() == out.shape[2]


@pytest.mark.parametrize("key_count", [None, 11])
def test_long_jobs_are_cut_into_several_launches(kernels, monkeypatch, key_count):
    monkeypatch.setattr(retrieve_kernel, "LAUNCH_WORK", 1)
    check(make_case(2, 170, key_count))


def test_ids_outside_the_tables_stay_within_bounds(kernels):
    case = make_case(2, 150)
    case.key_ids[:, ::5], case.value_ids[:, 1::5] = 99, len(case.values) + 50
    found, _ = run(case, cuts=[140, 141])
    case.key_ids[:, ::5], case.value_ids[:, 1::5] = -1, len(case.values) - 1
    for got, want in zip(found, run(case, cuts=[140, 141])[0], strict=True):
        np.testing.assert_array_equal(got, want)


def test_past_the_kernels_limits_the_plain_path_answers(kernels):
    check(make_case(2, 30, k=retrieve_kernel.MAX_K + 1))
    assert dispatch.backend() == "plain"
