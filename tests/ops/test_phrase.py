import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError, ops
from mlx_triple.ops import dispatch, phrase, phrase_host, phrase_naive

BUCKETS = [(1, 2, 3, 4, 6, 8, 12), (1,), (2, 7), (1, 3, 20)]


def case(seed, time=70):
    """Text of a few tokens, so that matches are long and tie, with any k, buckets and window."""
    random = np.random.default_rng(seed)
    odds = [(0.85, 0.1, 0.05), (1 / 3, 1 / 3, 1 / 3), (1, 0, 0)][seed % 3]
    text = random.choice([0, 1, 150_000], (2, time), p=odds)
    return text, (1, 3, 8)[seed // 3 % 3], BUCKETS[seed % 4], int(random.integers(1, 90))


def naive(text, k, buckets, window):
    found = [[phrase_naive.phrase_match(row, t, k, buckets, window) for t in range(len(row))] for row in text]
    return np.moveaxis(np.array(found).reshape(len(text), -1, k, 3), 3, 0)


@pytest.fixture(params=["host", "traced", "kernel"])
def search(request):
    """`phrase_match` on each path."""
    if request.param == "kernel":
        request.getfixturevalue("kernels")
        yield ops.phrase_match
        return
    with dispatch.force("plain"), pytest.MonkeyPatch.context() as patch:
        if request.param == "traced":
            patch.setattr(dispatch, "choose", lambda *_: phrase.phrase_plain.traced)
        yield ops.phrase_match


@pytest.mark.parametrize("seed", range(12))
def test_any_split_gives_the_naive_matches(search, seed):
    text, k, buckets, window = case(seed)
    expected = naive(text.tolist(), k, buckets, window)
    whole, history = search(mx.array(text), k, buckets, window=window)
    assert history is None
    np.testing.assert_array_equal(whole, expected)
    history, parts = mx.zeros((2, window + buckets[-1] - 1), mx.int32), []
    for piece in mx.split(mx.array(text), [1, 2, 30, 31, 32, 68, 69], axis=1):
        found, history = search(piece, k, buckets, history, window=window)
        parts.append(np.array(found))
    np.testing.assert_array_equal(np.concatenate(parts, axis=2), expected)


@pytest.mark.parametrize("seed", range(3))
def test_padding_takes_no_position(search, seed):
    text, k, buckets, window = case(seed, 40)
    mask = np.random.default_rng(seed).random(text.shape) < 0.7
    mask[0, :20] = False
    history, parts = mx.zeros((2, window + buckets[-1] - 1), mx.int32), []
    for span in (slice(0, 20), slice(20, 39), slice(39, 40)):
        found, history = search(
            mx.array(text[:, span]), k, buckets, history, mx.array(mask[:, span]), window=window
        )
        parts.append(np.array(found))
    found = np.concatenate(parts, axis=2)
    assert not found[:, ~mask].any()
    for row in range(2):
        expected = naive([text[row, mask[row]].tolist()], k, buckets, window)
        np.testing.assert_array_equal(found[:, row, mask[row]], expected[:, 0])


def test_a_long_call_becomes_several(search, monkeypatch):
    monkeypatch.setattr(phrase, "MAX_TOKENS", 16)
    monkeypatch.setattr(phrase, "LAUNCH_WORK", 200)
    text, k, buckets, _ = case(4)
    np.testing.assert_array_equal(
        search(mx.array(text), k, buckets, window=25)[0], naive(text.tolist(), k, buckets, 25)
    )


@pytest.mark.parametrize("period", [1, 3, 1999])
def test_decoding_after_a_long_history(search, period):
    text = np.resize(np.random.default_rng(0).integers(0, 2, period), 5000)
    found, _ = search(mx.array(text[None, -1:]), 8, BUCKETS[0], mx.array(text[None, :-1] + 1, mx.int32))
    expected = phrase_naive.phrase_match(text.tolist(), 4999, 8, BUCKETS[0], 65_536)
    np.testing.assert_array_equal(np.array(found)[:, 0, 0].T, expected)


@pytest.mark.parametrize("seed", range(24))
def test_the_filter_of_a_long_history_loses_no_match(seed, monkeypatch):
    monkeypatch.setattr(phrase_host, "RECENT", 30)
    random, (_, k, buckets, _) = np.random.default_rng(seed), case(seed)
    # Some tokens are rare, and some share their low 16 bits.
    text = random.choice([0, 1, 2, 65_536, 7, 65_543], (2, 212), p=[0.5, 0.25, 0.15, 0.05, 0.03, 0.02])
    window = int(random.integers(35, 220))
    with dispatch.force("plain"):
        history = mx.array(text[:, :200] + 1, mx.int32)
        found, _ = ops.phrase_match(mx.array(text[:, 200:]), k, buckets, history, window=window)
    for row, ids in enumerate(text.tolist()):
        expected = [phrase_naive.phrase_match(ids, t, k, buckets, window) for t in range(200, 212)]
        np.testing.assert_array_equal(np.stack(found, axis=-1)[row], expected)


@pytest.mark.parametrize("padded", [False, True])
def test_a_checkpoint_asks_no_gradient_of_the_search(path, padded, request):
    tokens = mx.array(case(1, 9)[0])
    inputs = [tokens, mx.broadcast_to(mx.arange(9) > 1, (2, 9))][: 1 + padded]

    def total(scale, tokens, mask=None):
        return scale * ops.phrase_match(tokens, 3, (1, 2), mask=mask)[0].lengths.sum()

    gradient = mx.grad(mx.checkpoint(total))
    if request.node.callspec.params["path"] == "plain":
        gradient = mx.compile(gradient)
    assert gradient(mx.array(1.0), *inputs).item() == total(1, *inputs).item() > 0


def test_it_can_be_compiled():
    text, k, buckets, window = case(3)
    found = mx.compile(lambda tokens: list(ops.phrase_match(tokens, k, buckets, window=window)[0]))(
        mx.array(text)
    )
    np.testing.assert_array_equal(found, naive(text.tolist(), k, buckets, window))


@pytest.mark.parametrize("seed", range(12))
def test_an_index_gives_the_naive_matches_and_none_across_a_gap(seed, monkeypatch):
    monkeypatch.setattr(phrase_host, "BLOCK", 17)
    (context, asked), k, buckets, _ = case(seed, 120)
    context[np.random.default_rng(seed).random(120) < 0.05] = -1
    asked[10] = 150_001
    found = ops.PhraseIndex(context).search(
        mx.array(asked[None, 5:30]), k, buckets, mx.array(asked[None, :5] + 1)
    )
    for t in range(5, 30):
        text = [*context.tolist(), -2, *asked[: t + 1].tolist()]
        every = phrase_naive.phrase_match(text, len(text) - 1, 200, buckets, 200)
        own = [(at + t + 1, length, token) for at, length, token in every if at + t + 1 < 0 and token >= 0]
        np.testing.assert_array_equal(np.array(found)[:, 0, t - 5].T, (own + [(0, 0, 0)] * k)[:k])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": mx.zeros((1, 4))}, "integers"),
        ({"k": 0}, "k must be"),
        ({"buckets": (2, 1)}, "rising"),
        ({"buckets": ()}, "rising"),
        ({"window": 2**21}, "window must be"),
        ({"history": mx.zeros((2, 4), mx.int32)}, "history must be"),
        ({"mask": mx.ones((1, 3), mx.bool_)}, "mask must be"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        ops.phrase_match(**{"tokens": mx.array([[1, 2, 1, 2]]), "k": 2, "buckets": (1, 2)} | changes)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64])
def test_an_index_takes_ids_of_any_integer_type(dtype):
    found = ops.PhraseIndex(np.array([1, 2, 255], dtype)).search(mx.array([[1, 2]]), 1, (1, 2))
    assert found.tokens.tolist() == [[[2], [255]]]


@pytest.mark.parametrize("tokens", [np.zeros(0, int), np.zeros((1, 3), int), np.zeros(3), "notes.txt"])
def test_an_index_refuses_what_is_no_row_of_ids(tokens):
    with pytest.raises(UserError, match="integer ids"):
        ops.PhraseIndex(tokens)
