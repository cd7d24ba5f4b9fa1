import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_triple import evaluation, ops
from mlx_triple.data.batches import Batch, WindowSource
from mlx_triple.data.histories import WithHistories
from mlx_triple.data.stream import TokenStream
from mlx_triple.errors import UserError
from mlx_triple.models.triple import PhraseLookup, TripleLayer
from mlx_triple.training import loss

from .test_model import assert_same, lively_model, repetitive_tokens

CONTEXT = ops.PhraseIndex(np.array(repetitive_tokens((300,), seed=5)))


def predict(model, tokens, cache=None, context=None):
    return model.predict(tokens, cache, model.search(tokens, cache, context))


@pytest.mark.parametrize("arch", ["triple", "transformer-modern", "gated-hybrid"])
@pytest.mark.parametrize("context", [None, CONTEXT], ids=["alone", "context"])
def test_probabilities_sum_to_one_and_survive_any_split_past_the_history(arch, context):
    model, tokens = lively_model(arch, phrase_lookup=True, history=9, matches=5), repetitive_tokens((2, 60))
    whole, cache = predict(model, tokens, None, context).logits(), model.make_cache()
    np.testing.assert_allclose(mx.exp(whole).sum(axis=-1), 1, atol=1e-5)
    parts = [
        predict(model, part, cache, context).logits() for part in mx.split(tokens, [1, 2, 45, 46], axis=1)
    ]
    assert_same(mx.concatenate(parts, axis=1), whole)


def test_large_logits_are_mixed_as_small_ones_are(monkeypatch):
    model, tokens, found = lively_model("triple"), repetitive_tokens((2, 30)), []
    for smallest in (0, 1 << 30):
        monkeypatch.setattr(ops.lookup_plain, "SMALLEST", smallest)
        _, tree = nn.value_and_grad(model, lambda: mx.sin(model(tokens)).mean())()
        found.append(mx.concatenate([leaf.flatten() for _, leaf in tree_flatten([model(tokens), tree])]))
    assert_same(*found)


def test_reading_a_prompt_leaves_the_state_of_predicting_it():
    model, tokens = lively_model("triple", history=50), repetitive_tokens((2, 130))
    cache = model.make_cache()
    for part in mx.split(tokens[:, :120], [80, 85], axis=1):
        model.read(part, cache)
    assert_same(model(tokens[:, 120:], cache), model(tokens)[:, 120:])


def test_left_padding_changes_nothing():
    model, tokens = lively_model("triple"), repetitive_tokens((2, 30))
    cache = model.make_cache()
    for part in cache:
        part.left_padding = mx.array([0, 12])
    logits = mx.concatenate([model(part, cache) for part in mx.split(tokens, [8], axis=1)], axis=1)
    assert_same(logits[1, 12:], model(tokens[1:, 12:])[0])


def test_a_compiled_model_gives_the_same_logits():
    model, tokens = lively_model("triple", layers=1), repetitive_tokens((2, 30))
    assert_same(mx.compile(model)(tokens), model(tokens))


def test_a_context_is_copied_from():
    model, code = lively_model("triple"), [9, 2, 14, 5, 18, 1, 6, 20, 13, 4, 16]
    context = ops.PhraseIndex(np.array([*CONTEXT.tokens, *code, *CONTEXT.tokens]))
    without, within = (
        predict(model, mx.array([code[:-1]]), None, own).logits()[0, -1] for own in (None, context)
    )
    assert within.argmax() == code[-1] != without.argmax()


def test_a_contexts_long_match_beats_a_surprising_token_of_the_history():
    mx.random.seed(0)
    lookup, code = PhraseLookup(4), [1, 2, 3, 4, 5, 6, 7, 7, 8]
    lookup.from_match *= 0  # which leaves only the trust that is given
    tokens, logits = mx.array([code[:-1]]), mx.array([[[0.0] + [-20.0] * 8] * 8])
    mixed = lookup(tokens, mx.zeros((1, 8, 4)), logits, context=ops.PhraseIndex(np.array(code)))
    assert mx.exp(mixed[0, -1, 8]) > 0.8


def test_temperature_sharpens_the_network_and_not_the_copying():
    prediction = predict(lively_model("triple"), repetitive_tokens((1, 30)))
    network, tokens, log_weights = (np.array(part[0, -1]) for part in prediction)
    expected = np.exp(network / 0.5) / np.exp(network / 0.5).sum()
    np.add.at(expected, tokens, np.exp(log_weights))
    for temp in (0.5, mx.array([[[0.5]]])):
        assert_same(mx.softmax(prediction.logits(temp)[0, -1] / 0.5), expected / expected.sum())


@pytest.mark.parametrize("positions", [None, np.array([[3, 29, 11], [0, 7, 7]], np.int32)])
def test_training_and_scoring_agree_with_the_logits_in_slices_or_whole(positions, monkeypatch):
    model, ids = lively_model("triple"), np.array(repetitive_tokens((2, 31)), np.int32)
    at = (np.arange(2)[:, None], np.arange(30)[None] if positions is None else positions)
    targets = ids[:, 1:][at]
    batch = Batch(ids[:, :-1], targets, np.ones(targets.shape, np.float32), positions)
    expected = -np.take_along_axis(np.array(model(mx.array(batch.inputs)))[at], targets[..., None], -1)[
        ..., 0
    ]
    arrays = {name: mx.array(value) for name, value in batch._asdict().items() if value is not None}
    gradients = []
    for most in (1 << 20, 23 * 5):
        for module in (loss, evaluation):
            monkeypatch.setattr(module, "MAX_LOGITS", most)
        assert_same(evaluation.score(model, batch)[0], expected)
        value, tree = nn.value_and_grad(model, loss.batch_loss)(
            model, loss.with_matches(model, arrays), mx.array(1.0), None, False
        )
        assert_same(value, expected.sum())
        gradients.append(mx.concatenate([leaf.flatten() for _, leaf in tree_flatten(tree)]))
    assert_same(*gradients)


def test_histories_are_the_training_text_before_each_row_and_follow_the_step_alone():
    # Each token is its own position, and 3,000 to 4,000 is held out.
    stream = TokenStream(np.arange(9000, dtype=np.int32), np.array([[0, 3000], [4000, 9000]]))
    ids, sizes = stream.read(0, len(stream))[0], set()

    def source():
        return WithHistories(WindowSource(stream, 6, 50, seed=1), stream, 2000, seed=1)

    running = source()
    for index in range(60):
        (batch,), (again,) = (own.step(index).batches for own in (running, source()))
        np.testing.assert_array_equal(batch.history, again.history)
        for history, start, targets in zip(batch.history, batch.starts, batch.targets, strict=True):
            earlier = history[history > 0] - 1
            np.testing.assert_array_equal(earlier, ids[start - len(earlier) : start])
            assert not np.isin(targets, earlier).any()
            sizes.add(len(earlier))
    assert {0, 2000} < sizes and max(sizes) == 2000


def test_the_layer_and_the_lookup_work_in_another_model():
    mx.random.seed(0)
    embed, layer, lookup, tokens = (
        nn.Embedding(23, 16),
        TripleLayer(16),
        PhraseLookup(16),
        repetitive_tokens((2, 20)),
    )

    def run(tokens, own=None, searched=None):
        hidden = embed(tokens) + layer(embed(tokens), own)
        return lookup(tokens, hidden, embed.as_linear(hidden), searched)

    caches = layer.make_cache(), lookup.make_cache()
    assert_same(
        mx.concatenate([run(part, *caches) for part in mx.split(tokens, [7, 8], axis=1)], axis=1), run(tokens)
    )


def test_the_module_needs_a_place_beside_that_of_the_step_before():
    with pytest.raises(UserError, match="matches must be"):
        PhraseLookup(16, matches=1)
