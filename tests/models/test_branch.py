"""A block through the fused ops equals its modules called one by one, whatever those modules are."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_triple import build_model
from mlx_triple.ops import dispatch, norm
from tests.emulator import recorder

TOKENS = mx.array(np.random.default_rng(0).integers(0, 12, (2, 19)))
LAYER_KERNELS = {"norm_conv", "swiglu", "norm_project"}


def unfused(model, tokens):
    x = model.embed(tokens)
    for block in model.layers:
        x, ffn = x + block.mixer(block.norm(x)), block.ffn
        u = block.ffn_norm(x)
        if "conv" in block:
            u, _ = norm.convolve(u, block.conv.taps, None, None)
        x = x + ffn.down(ffn.up(u) * nn.silu(ffn.gate(u)))
    return model.final_norm(x)


def quantize(model):
    nn.quantize(model.layers[0], group_size=32, bits=8)


def adapt(model):
    model.freeze()
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": 1.0, "dropout": 0.0})


def halve_norms(model):
    for block in model.layers:
        block.ffn_norm.set_dtype(mx.bfloat16)


@pytest.mark.parametrize(
    ("settings", "change", "fused"),
    [
        ({"arch": "triple"}, None, LAYER_KERNELS),
        ({"arch": "transformer-modern"}, None, LAYER_KERNELS),
        ({"arch": "triple", "norm": "layer"}, None, {"swiglu"}),
        ({"arch": "triple"}, quantize, {"norm_conv"}),
        ({"arch": "triple"}, adapt, {"norm_conv"}),
        ({"arch": "triple"}, halve_norms, LAYER_KERNELS),
    ],
    ids=["triple", "baseline", "LayerNorm", "quantized", "LoRA", "mixed types"],
)
def test_outputs_gradients_and_decoding_match(kernels, settings, change, fused):
    mx.random.seed(0)
    model = build_model(**settings, vocab_size=12, d_model=32, layers=1, heads=2, query="none")
    if change:
        change(model)
    # Away from the start, where gains are 1 and adapters 0.
    model.update(tree_map(lambda x: x + mx.random.normal(x.shape, x.dtype) / 8, model.trainable_parameters()))
    pull = mx.random.normal((*TOKENS.shape, 32))

    def results(forward):
        _, gradients = nn.value_and_grad(model, lambda: (forward(TOKENS) * pull).sum())()
        return [forward(TOKENS), *(g for _, g in tree_flatten(gradients))]

    with recorder.watching() as (_, used):
        found, cache = results(model.hidden), model.make_cache()
        pieces = [model.hidden(piece, cache) for piece in mx.split(TOKENS, [1, 17, 18], axis=1)]
    with dispatch.force("plain"):
        expected = results(lambda tokens: unfused(model, tokens))

    assert set(recorder.by_file(used)) & LAYER_KERNELS == fused
    for got, wanted in zip([mx.concatenate(pieces, axis=1), *found], [expected[0], *expected], strict=True):
        tolerance = 2e-5 if wanted.dtype == mx.float32 else 2**-7
        assert mx.abs(got - wanted).max() <= tolerance * mx.abs(wanted).max()
