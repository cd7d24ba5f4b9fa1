"""The phrase lookup's steps after the search, on both paths, against their float64 definitions."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError
from mlx_triple.ops import Matches, lookup, lookup_naive, lookup_probes
from mlx_triple.ops.activations import log_softmax
from mlx_triple.ops.selfcheck import normal

from .scan_cases import as_numpy
from .test_layer import check


def naive_log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def case(rows, k, vocab_size, sets=1):
    """Weights large enough that a position's matches switch different units on."""
    of_hidden, *found, evidence = (arrays := lookup_probes.clues(mx.float32, k, rows, sets))[:5]
    matches = Matches(found[0], found[1], found[2] % vocab_size)
    scorer = [weight * 20 for weight in arrays[5:9]] + arrays[9:]
    return 3 * normal((rows, vocab_size), 0), of_hidden / 4, matches, evidence, scorer


def naive_weights(logits, of_hidden, matches, evidence, scorer):
    table, evidence, k = np.stack(matches, axis=-1), as_numpy(evidence), len(scorer[1])
    return np.array(
        [
            [
                lookup_naive.weigh(log_probs, own, found[at : at + k], proofs[at : at + k], scorer)
                for at in range(0, len(found), k)
            ]
            for log_probs, own, found, proofs in zip(
                naive_log_softmax(logits), of_hidden, table, evidence, strict=True
            )
        ]
    ).reshape(evidence.shape)


@pytest.mark.parametrize(("k", "width"), [(2, 1), (24, 300)])
def test_advancing_in_any_pieces(path, k, width):
    found, tokens = np.array(lookup_probes.matches(3, 12, k)), np.arange(36).reshape(3, 12)
    history, best, parts = mx.zeros((3, width), mx.int32), None, []
    for span in (slice(0, 1), slice(1, 2), slice(2, 11), slice(11, 12)):
        piece = Matches(*map(mx.array, found[:, :, span]))
        matches, history, best = lookup.advance(piece, mx.array(tokens[:, span]), history, best, None)
        parts.append(np.array(matches))
    found[:, :, 0, -1] = 0
    found[:, :, 1:, -1] = found[0, :, :-1, 0] - 1, found[1, :, :-1, 0] > 0, found[2, :, :-1, 0]
    np.testing.assert_array_equal(np.concatenate(parts, axis=2), found)
    np.testing.assert_array_equal(history, np.pad(tokens + 1, [(0, 0), (width, 0)])[:, -width:])


@pytest.mark.parametrize("cuts", [[], [1, 2, 31, 33, 34, 69]])
@pytest.mark.parametrize("count", [2, 48])
def test_evidence_in_any_pieces(path, count, cuts):
    log_probs, tokens = log_softmax(3 * normal((2, 70, 7), 0)), lookup_probes.matches(2, 70)[1] % 7
    lengths, state, parts = lookup_probes.matches(2, 70, count)[1], None, []
    for piece in zip(*(mx.split(x, cuts, axis=1) for x in (log_probs, tokens, lengths)), strict=True):
        found, state = lookup.evidence(*piece, state, None)
        parts.append(np.array(found))
    exact, text = as_numpy(log_probs), np.array(tokens)
    expected = [lookup_naive.evidence(exact[b], text[b], t, n) for (b, t, _), n in np.ndenumerate(lengths)]
    np.testing.assert_allclose(np.concatenate(parts, axis=1).ravel(), expected, rtol=1e-6)


def test_a_cache_of_another_shape_is_refused():
    log_probs, tokens = mx.zeros((2, 1, 7)), mx.zeros((2, 1), mx.int32)
    for shape, message in (((1, 7), "batch of 2"), ((2, 6), "vocabulary")):
        with pytest.raises(UserError, match=message):
            lookup.evidence(
                log_probs, tokens, tokens[..., None], [mx.zeros(shape), mx.zeros((2, 31, 1))], None
            )


@pytest.mark.parametrize(("k", "vocab_size", "sets"), [(2, 3, 1), (24, 259, 2), (32, 6400, 1)])
def test_weights(path, k, vocab_size, sets):
    logits, of_hidden, matches, evidence, scorer = case(9, k, vocab_size, sets)
    found = lookup.weigh(log_softmax(logits), of_hidden, matches, evidence, scorer)
    expected = naive_weights(
        as_numpy(logits), as_numpy(of_hidden), matches, evidence, [*map(as_numpy, scorer)]
    )
    np.testing.assert_allclose(found, expected, rtol=2e-6, atol=2e-5)


@pytest.mark.parametrize(("rows", "k", "vocab_size"), [(1, 24, 259), (16, 2, 3), (19, 24, 259), (9, 32, 130)])
def test_losses_and_their_gradients(path, rows, k, vocab_size):
    logits, of_hidden, matches, evidence, scorer = case(rows, k, vocab_size)
    targets = mx.where(mx.arange(rows) % 3 < 2, matches.tokens[:, 0], vocab_size - 1)

    def losses(logits, of_hidden, *scorer):
        return lookup.losses(logits, targets, log_softmax(logits), of_hidden, matches, evidence, scorer)

    def naive(logits, of_hidden, *scorer):
        weights, network = (
            naive_weights(logits, of_hidden, matches, evidence, scorer),
            naive_log_softmax(logits),
        )
        mixed = np.array([*map(lookup_naive.mix, network, np.array(matches.tokens), weights)])
        return [-log_probs[np.arange(rows), np.array(targets)] for log_probs in (mixed, network)]

    check(losses, naive, [logits, of_hidden, *scorer])


@pytest.mark.parametrize("temps", [None, [0.7], [0.05, 1.0, 3.0]])
@pytest.mark.parametrize(("count", "vocab_size"), [(2, 3), (48, 259)])
def test_the_mixture_and_its_gradients(path, count, vocab_size, temps):
    following = lookup_probes.matches(3, count)[2] % vocab_size
    temp = temps and mx.array(temps)[:, None]

    def naive(logits, log_weights):
        rows = naive_log_softmax(logits), np.array(following), log_weights, np.resize(temps or 1, 3)
        return [np.array([*map(lookup_naive.mix, *rows)])]

    def mix(logits, log_weights):
        return [lookup.mix(log_softmax(logits), following, log_weights, temp)]

    check(mix, naive, [normal((3, vocab_size), 0) / 2, 2 * normal((3, count), 1)])
