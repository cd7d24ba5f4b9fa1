"""The flagship model, with its phrase lookup, through the kernels as a user's run reaches them."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import build_model, ops
from mlx_triple.ops import dispatch
from mlx_triple.training.batch import Batch, Step
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import make_recipe
from tests.emulator import recorder

TOKENS = np.random.default_rng(0).integers(0, 12, (2, 141), np.int32)
KERNEL_FILES = {
    *("triple_scan", "norm_conv", "swiglu", "norm_project"),
    *("phrase_match", "phrase_state", "phrase_weigh", "phrase_spread"),
}


def decode_and_train(dtype):
    """The logits of prompts and single tokens, the first gradient's norm, and three steps' losses.

    Two heads, one row or two, and short prompts give the kernels inputs of fewer than 8 elements.
    """
    mx.random.seed(0)
    model = build_model("triple", vocab_size=12, d_model=16, layers=1, heads=2, key_dim=8)
    model.set_dtype(getattr(mx, dtype))
    cache = model.make_cache()
    logits = [model(piece, cache) for piece in mx.split(mx.array(TOKENS[:1, :11]), [9, 10], axis=1)]
    # A padded batch as mlx-lm reads and decodes it, then evaluation, which has no cache.
    cache = model.make_cache()
    for part in cache:
        part.prepare(lengths=[3, 2])
    logits.append(model(mx.array(TOKENS[:, :3]), cache)[:1])
    for part in cache:
        part.finalize()
    logits.append(model(mx.array(TOKENS[:, 3:4]), cache)[1:])
    logits += [model(mx.array(TOKENS[:1, :length])) for length in (1, 5, 141)]

    batch = Batch(TOKENS[:, :-1], TOKENS[:, 1:], np.ones((2, 140), np.float32))
    source = SimpleNamespace(step=lambda index: Step([batch], 280.0))
    recipe = make_recipe("triple", iters=3, batch_size=2, seq_len=140)
    steps = list(Trainer(model, recipe, source, dtype=dtype).run())
    logits = np.array(mx.concatenate(logits, axis=1).astype(mx.float32))
    return logits, steps[0].grad_norm, [step.loss for step in steps]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 1e-2)])
def test_checked_kernels_give_the_results_of_the_plain_path(kernels, monkeypatch, tmp_path, dtype, tolerance):
    monkeypatch.setenv("MLX_TRIPLE_CACHE", str(tmp_path))
    with dispatch.force("auto"), recorder.watching() as (checked, used):
        logits, norm, losses = decode_and_train(dtype)
        assert ops.backend() == kernels
    with dispatch.force("plain"):
        plain_logits, plain_norm, plain_losses = decode_and_train(dtype)

    np.testing.assert_allclose(logits, plain_logits, atol=tolerance * np.abs(plain_logits).max())
    np.testing.assert_allclose(norm, plain_norm, rtol=tolerance)
    np.testing.assert_allclose(losses, plain_losses, rtol=tolerance / 10)
    assert losses[-1] < losses[0]
    assert {each.kernel.file for each in used} >= KERNEL_FILES
    assert set(used) <= set(checked), "the model ran a pass that the self-check had not"
