import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models import cache as stock

from mlx_triple import ARCHITECTURES, UserError, build_model

every_architecture = pytest.mark.parametrize("arch", ARCHITECTURES)


def lively_model(arch, **overrides):
    """A small model with weights large enough that every part moves the logits."""
    mx.random.seed(0)
    shape = {"vocab_size": 23, "d_model": 16, "layers": 2, "heads": 2, "state_dim": 5, "max_positions": 64}
    model = build_model(arch, **{**shape, **overrides})
    model.update(tree_map(lambda w: w + 0.25 * mx.random.normal(w.shape), model.parameters()))
    return model


def repetitive_tokens(shape, seed=0):
    """Few distinct tokens, so that retrieval scores tie and the bounded memory overflows."""
    odds = np.array([8, 4, 2, 1, 1]) / 16
    return mx.array(np.random.default_rng(seed).choice([0, 3, 7, 11, 22], shape, p=odds))


def assert_same(ours, expected):
    np.testing.assert_allclose(np.array(ours), np.array(expected), rtol=1e-4, atol=1e-4)


@every_architecture
def test_changing_a_token_moves_no_earlier_logit(arch):
    model, tokens = lively_model(arch), repetitive_tokens((1, 40))
    places = np.array([1, 2, 15, 16, 17, 20, 39])
    changed = np.repeat(np.array(tokens), len(places), axis=0)
    changed[np.arange(len(places)), places] = 5
    # A product's rounding depends on the row, so each is compared with the same row of another batch.
    before, after = (np.array(model(rows)) for rows in (mx.repeat(tokens, len(places), 0), mx.array(changed)))
    for row, place in enumerate(places):
        np.testing.assert_allclose(after[row, :place], before[row, :place], rtol=0, atol=1e-5)
        assert np.abs(after[row, place] - before[row, place]).max() > 1e-2


@every_architecture
def test_any_split_through_the_cache_gives_the_same_logits(arch):
    model, tokens = lively_model(arch), repetitive_tokens((2, 50))
    whole = model(tokens)
    random = np.random.default_rng(1)
    splits = [range(1, 50), *(sorted(random.choice(np.arange(1, 50), n, replace=False)) for n in (1, 3, 9))]
    for cuts in splits:
        cache = model.make_cache()
        parts = [model(part, cache=cache) for part in mx.split(tokens, [int(cut) for cut in cuts], axis=1)]
        assert_same(mx.concatenate(parts, axis=1), whole)


@every_architecture
def test_right_padded_prefill_holds_each_rows_state(arch):
    model, tokens, lengths = lively_model(arch), repetitive_tokens((3, 31)), [30, 1, 17]
    singles = [model.make_cache() for _ in lengths]
    assert {type(part) for part in singles[0]} <= {stock.ArraysCache, stock.KVCache}
    cache = [parts[0].merge(list(parts)) for parts in zip(*singles, strict=True)]
    for part in cache:
        part.prepare(lengths=lengths, right_padding=[30 - length for length in lengths])
    for piece in (tokens[:, :20], tokens[:, 20:30]):
        model(piece, cache=cache)
    for part in cache:
        part.finalize()
    rows, places = mx.arange(3), mx.array(lengths)
    assert_same(model(tokens[rows, places][:, None], cache=cache)[:, 0], model(tokens)[rows, places])


@pytest.mark.parametrize("arch", ["triple", "gated-hybrid", "assoc-sum"])
def test_the_cache_does_not_grow(arch):
    model = lively_model(arch, max_positions=400)
    cache, sizes = model.make_cache(), []
    for length in (3, 300):
        model(repetitive_tokens((1, length)), cache=cache)
        sizes.append(sum(part.nbytes for part in cache))
    assert sizes[0] == sizes[1] > 0


@pytest.mark.parametrize("arch", ["triple", "transformer", "assoc-concat", "gated-hybrid"])
def test_checkpointing_keeps_the_gradients_with_dropout_on(arch):
    model, tokens = lively_model(arch, dropout=0.3), repetitive_tokens((2, 20))
    model.train()

    def gradients(seed, checkpoint):
        def loss():
            return mx.sin(model.hidden(tokens, key=mx.random.key(seed), checkpoint=checkpoint)).mean()

        return mx.concatenate([g.flatten() for _, g in tree_flatten(nn.value_and_grad(model, loss)()[1])])

    assert_same(gradients(1, True), gradients(1, False))
    assert not mx.allclose(gradients(1, False), gradients(2, False), atol=1e-3)


@every_architecture
def test_bfloat16_stays_bfloat16(arch):
    model = lively_model(arch)
    model.set_dtype(mx.bfloat16)
    assert model(repetitive_tokens((1, 9))).dtype == mx.bfloat16


def test_a_length_past_the_position_table_is_refused():
    model = lively_model("triple-hybrid", max_positions=8)
    with pytest.raises(UserError, match="position table of 8"):
        model(repetitive_tokens((1, 9)))
    cache = model.make_cache()
    model(repetitive_tokens((1, 8)), cache=cache)
    with pytest.raises(UserError, match="9 tokens"):
        model(repetitive_tokens((1, 1)), cache=cache)


@pytest.mark.parametrize("tokens", [mx.array([1, 2]), [[1, 2]], np.array([[1, 2]])])
def test_tokens_of_another_form_are_refused(tokens):
    with pytest.raises(UserError, match="batch, time"):
        lively_model("triple")(tokens)
