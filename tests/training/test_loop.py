import math
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_triple
from mlx_triple import UserError
from mlx_triple.training import loss as loss_module
from mlx_triple.training.batch import Batch, Step
from mlx_triple.training.loop import DivergenceError, Trainer
from mlx_triple.training.recipe import Recipe
from tests.training.support import (
    ON_CPU,
    TIME,
    Changed,
    Rows,
    assert_close,
    first_gradient,
    flat,
    make_trainer,
)


def whole(batch):
    return Step([batch], float(batch.weights.sum()))


@pytest.mark.parametrize("clip", [0.0, 0.01])
def test_a_step_is_the_clipped_gradient_of_the_weighted_mean(clip):
    trainer = make_trainer(recipe={"grad_clip": clip})
    (batch,), total = Rows().step(0)
    inputs, targets, weights = map(mx.array, batch[:3])

    def plain_loss():
        return (nn.losses.cross_entropy(trainer.model(inputs), targets) * weights).sum() / total

    loss, gradients = nn.value_and_grad(trainer.model, plain_loss)()
    expected = flat(gradients)
    norm = np.linalg.norm(expected)
    assert_close(first_gradient(trainer), expected * (clip / norm if clip else 1))
    result = next(make_trainer(recipe={"grad_clip": clip}).run())
    assert (result.step, result.tokens, result.weight) == (1, 4 * TIME, total)
    assert (result.loss, result.grad_norm) == pytest.approx((float(loss), norm), rel=1e-5)


@pytest.mark.parametrize("parts", [2, 3, 4])
def test_accumulation_gives_the_gradient_of_one_large_batch(parts):
    assert_close(first_gradient(make_trainer(Rows(parts))), first_gradient(make_trainer()))


@pytest.mark.parametrize("arch", ["transformer", "gated-hybrid"])
def test_gradient_checkpointing_changes_no_gradient_with_dropout_on(arch):
    plain, recomputed = (
        first_gradient(make_trainer(arch=arch, dropout=0.3, gradient_checkpointing=flag))
        for flag in (False, True)
    )
    assert_close(recomputed, plain)


def test_dropout_follows_the_seed_the_step_and_the_micro_batch():
    (batch,), total = Rows().step(0)

    def loss(seed=0, step=0, copies=1):
        trainer = make_trainer(
            Changed(lambda *_: Step([batch] * copies, total * copies)), dropout=0.3, seed=seed
        )
        trainer.step = step
        mx.random.seed(np.random.default_rng().integers(1 << 30))
        return round(next(trainer.run()).loss, 5)

    assert loss() == loss()
    assert len({loss(), loss(seed=1), loss(step=1), loss(copies=2)}) == 4


def test_the_model_is_traced_once_for_each_batch_shape(monkeypatch):
    def by_turns(index, batch):
        return Step(
            [batch] * (1 + index % 3) + [Batch(*(array[:2] for array in batch[:3]))] * (index % 2),
            9.0 + index,
        )

    trainer = make_trainer(
        Changed(by_turns), dropout=0.3, recipe={"iters": 7, "warmup": 3, "schedule": "cosine"}
    )
    shapes, hidden = [], type(trainer.model).hidden

    def spy(model, tokens, **options):
        shapes.append(tokens.shape)
        return hidden(model, tokens, **options)

    monkeypatch.setattr(type(trainer.model), "hidden", spy)
    assert [result.step for result in trainer.run()] == list(range(1, 8))
    assert shapes == [(4, TIME), (2, TIME)]


def test_the_schedule_reaches_the_compiled_step():
    def movement(warmup):
        trainer = make_trainer(recipe={"warmup": warmup})
        before = flat(trainer.model.parameters())
        next(trainer.run())
        return flat(trainer.model.parameters()) - before

    assert_close(movement(4) * 4, movement(0), 1e-3)


def test_pausing_changes_nothing_and_each_yield_shows_its_own_weights():
    unbroken, paused = make_trainer(dropout=0.3), make_trainer(dropout=0.3)
    for result in unbroken.run():
        list(paused.run(until=result.step))
        assert not unbroken.model.training
        assert_close(
            flat(paused.model.parameters()), flat(unbroken.model.parameters()), 0 if ON_CPU else 1e-2
        )


def test_positions_score_only_the_chosen_steps():
    positions = np.array([[0, 3], [1, 7], [2, 4], [5, 6]], np.int32)

    def chosen(_, batch):
        targets = np.take_along_axis(batch.targets, positions, 1)
        return whole(Batch(batch.inputs, targets, np.ones((4, 2), np.float32), positions))

    def masked(_, batch):
        weights = np.zeros_like(batch.weights)
        np.put_along_axis(weights, positions, 1, 1)
        return whole(batch._replace(weights=weights))

    assert_close(first_gradient(make_trainer(Changed(chosen))), first_gradient(make_trainer(Changed(masked))))


def test_key_share_reaches_the_model():
    routed = Changed(lambda _, batch: whole(batch._replace(key_share=np.zeros((1, 4, TIME), np.float32))))
    trainer = make_trainer(routed)
    next(trainer.run())
    _, keys, values = np.split(
        np.array(trainer.optimizer.state["moments"]["layers"][0]["mixer"]["qkv"]["weight"]["m"]), 3
    )
    assert not keys.any()
    assert values.any()


def test_bfloat16_computes_over_float32_masters():
    trainer = make_trainer(dtype="bfloat16")
    gradient, exact = first_gradient(trainer), first_gradient(make_trainer())
    assert_close(gradient, exact, 0.05)
    assert np.abs(gradient - exact).max() > 1e-5 * np.abs(exact).max()
    assert {value.dtype for _, value in tree_flatten(trainer.model.parameters())} == {mx.float32}


def test_the_sliced_loss_has_the_whole_one_s_gradient(monkeypatch):
    expected = first_gradient(make_trainer())
    monkeypatch.setattr(loss_module, "MAX_LOGITS", 259 * 13)
    assert_close(first_gradient(make_trainer()), expected)


def test_the_sliced_loss_never_holds_all_logits(monkeypatch):
    rows, vocabulary = 2048, 2048
    monkeypatch.setattr(loss_module, "MAX_LOGITS", 32 * vocabulary)
    model = mlx_triple.build_model("transformer", vocab_size=vocabulary, d_model=4, heads=1, layers=1)
    tokens = mx.zeros((rows // 8, 8), mx.int32)
    batch = {"inputs": tokens, "targets": tokens, "weights": mx.ones(tokens.shape)}
    mx.eval(model.parameters(), batch)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(nn.value_and_grad(model, loss_module.batch_loss)(model, batch, mx.array(1.0), None, False))
    assert mx.get_peak_memory() - before < rows * vocabulary * 4 / 2


@pytest.mark.parametrize("weight, what", [(math.nan, "the loss"), (1e30, "the gradient")])
def test_a_step_that_is_not_finite_is_not_applied(weight, what):
    def spoil(index, batch):
        return Step([batch._replace(weights=batch.weights * (weight if index == 1 else 1))], 16.0)

    trainer = make_trainer(Changed(spoil))
    steps = trainer.run()
    next(steps)
    before = flat([trainer.model.parameters(), trainer.optimizer.state])
    with pytest.raises(DivergenceError, match=f"{what} is not finite at step 2"):
        next(steps)
    assert trainer.step == 1
    assert np.array_equal(flat([trainer.model.parameters(), trainer.optimizer.state]), before)


def test_a_step_with_nothing_to_score_moves_nothing():
    trainer = make_trainer(Changed(lambda _, batch: whole(batch._replace(weights=batch.weights * 0))))
    before = flat(trainer.model.parameters())
    assert [result.weight for result in trainer.run()] == [0, 0, 0]
    assert np.array_equal(flat(trainer.model.parameters()), before)


class Foreign(nn.Module):
    """A model that knows nothing of this package."""

    def __init__(self):
        super().__init__()
        self.tokens, self.drop = nn.Embedding(16, 8), nn.Dropout(0.3)
        self.norm, self.head = nn.BatchNorm(8), nn.Linear(8, 16)

    def __call__(self, tokens):
        return self.head(self.drop(self.norm(self.tokens(tokens))))


def foreign_trainer(rate, **options):
    mx.random.seed(0)
    tokens = np.arange(16, dtype=np.int32).reshape(2, 8)
    source = SimpleNamespace(
        step=lambda _: Step([Batch(tokens, 15 - tokens, np.ones((2, 8), np.float32))], 16)
    )
    return Trainer(Foreign(), Recipe(iters=30, optimizer="muon", learning_rate=rate), source, **options)


def test_any_module_from_tokens_to_logits_trains_and_its_embedding_goes_to_adam():
    trainer = foreign_trainer(0.1)
    losses = [result.loss for result in trainer.run()]
    assert max(losses[-5:]) < losses[0] / 2
    moments = trainer.optimizer.state["moments"]
    assert (sorted(moments["tokens"]["weight"]), sorted(moments["head"]["weight"])) == (["m", "v"], ["v"])
    mx.eval(trainer.model.parameters())
    with pytest.raises(UserError, match="wrap your layers"):
        foreign_trainer(0.1, gradient_checkpointing=True)


def test_mlxs_own_dropout_depends_on_the_seed_and_the_step_alone():
    whole, late, other = foreign_trainer(1e-12), foreign_trainer(1e-12), foreign_trainer(1e-12, seed=1)
    state = mx.random.state[0].tolist()
    losses = [result.loss for result in whole.run(3)]
    assert mx.random.state[0].tolist() == state
    assert min(np.abs(np.diff(losses))) > 1e-3
    late.step = 2
    assert next(late.run()).loss == pytest.approx(losses[2], abs=1e-6)
    assert abs(next(other.run()).loss - losses[0]) > 1e-3
