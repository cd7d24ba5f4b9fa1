"""Whole models through the scan kernels."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import build_model, ops
from mlx_triple.ops import dispatch
from mlx_triple.training.batch import Batch, Step
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import make_recipe

# The state sizes whose kernels test_scan.py compiles, at a length of several chunks.
MODELS = pytest.mark.parametrize(("arch", "state_dim"), [("triple-latent", 5), ("triple-slot", 12)])
TOKENS = np.random.default_rng(0).integers(0, 8, (2, 71), np.int32)


def _model(arch, state_dim):
    mx.random.seed(0)
    model = build_model(arch, vocab_size=8, d_model=16, layers=2, heads=2, state_dim=state_dim, dropout=0.0)
    # At its usual initial size the recurrence would hardly move the loss.
    return model.apply(lambda weight: 15 * weight if weight.ndim > 1 else weight)


def _losses(arch, state_dim):
    batch = Batch(TOKENS[:, :-1], TOKENS[:, 1:], np.ones((2, 70), np.float32))
    source = SimpleNamespace(step=lambda index: Step([batch], 140.0))
    recipe = make_recipe(arch, iters=4, batch_size=2, seq_len=70, learning_rate=1e-2)
    return [(step.loss, step.grad_norm) for step in Trainer(_model(arch, state_dim), recipe, source).run()]


@MODELS
def test_training_has_the_losses_of_the_plain_path(kernels, arch, state_dim):
    fused = _losses(arch, state_dim)
    assert ops.backend() == kernels
    with dispatch.force("plain"):
        np.testing.assert_allclose(fused, _losses(arch, state_dim), rtol=1e-4)
    assert fused[-1][0] < fused[0][0]


@MODELS
def test_prefill_then_decoding_has_the_logits_of_the_plain_path(kernels, arch, state_dim):
    model, tokens = _model(arch, state_dim), mx.array(TOKENS)
    cache = model.make_cache()
    fused = mx.concatenate([model(piece, cache) for piece in mx.split(tokens, [68, 69, 70], axis=1)], axis=1)
    with dispatch.force("plain"):
        np.testing.assert_allclose(fused, model(tokens), atol=1e-4)
