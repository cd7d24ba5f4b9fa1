"""Logits, loss and gradients against the authors' model, run in float64 with a causal convolution."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_triple import build_model
from mlx_triple.models.config import PAPER_VARIANTS

PARITY = Path(__file__).parents[1] / "fixtures" / "parity"
RENAMED = {
    "Wqkv": "mixer.qkv",
    "Wo": "mixer.out",
    "W1": "ffn.up",
    "W2": "ffn.down",
    "Wup": "ffn.up",
    "Wgate": "ffn.gate",
    "Wdown": "ffn.down",
    "Wq": "retrieval.query",
    "Wk": "retrieval.key",
    "Wv": "retrieval.value",
    "Wg": "retrieval.gate",
    "Wcat": "fuse",
}
FUSED = ["Wa", "Wb", "Wl", "Wr", "Wlambda", "Wgamma", "Wslot"]


def in_our_layout(tensors, prefix, config):
    theirs = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    ours = {}
    for layer in range(config.layers):
        for kind, target in (("weight", "project.weight"), ("bias", "gate_bias")):
            names = [f"layers.{layer}.{part}.{kind}" for part in FUSED]
            parts = [
                mx.unflatten(theirs.pop(name), 0, (config.heads, -1)) for name in names if name in theirs
            ]
            if parts:
                fused = mx.concatenate(parts, axis=1)
                ours[f"layers.{layer}.mixer.{target}"] = fused.flatten(0, 1) if kind == "weight" else fused
    for name, value in theirs.items():
        renamed = ".".join(RENAMED.get(part, part) for part in name.split("."))
        ours[renamed] = value.swapaxes(1, 2) if name == "conv.weight" else value
    return ours


def assert_close(ours, theirs, name):
    ours, theirs = np.array(ours), np.array(theirs)
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max(), name


# No code is published for transformer-plus-triple.
@pytest.mark.parametrize("arch", [name for name in PAPER_VARIANTS if name != "transformer-plus-triple"])
def test_matches_the_authors_model(arch):
    tensors, sizes = mx.load(str(PARITY / f"{arch}.safetensors"), return_metadata=True)
    model = build_model(arch, **{name: int(value) for name, value in sizes.items()})
    for block in model.layers:
        block.pop("idle", None)
    model.load_weights(list(in_our_layout(tensors, "weight/", model.config).items()))

    def loss():
        return nn.losses.cross_entropy(model(tensors["inputs"]), tensors["targets"], reduction="mean")

    value, grads = nn.value_and_grad(model, loss)()
    assert_close(model(tensors["inputs"]), tensors["logits"], "logits")
    assert_close(value, tensors["loss"], "loss")
    expected = in_our_layout(tensors, "grad/", model.config)
    grads = dict(tree_flatten(grads))
    assert grads.keys() == expected.keys()
    for name, grad in grads.items():
        if name.endswith("project.weight"):
            # Compare each of the fused matrices at its own scale.
            size, heads = model.config.state_dim, model.config.heads
            cuts = [size, 2 * size, 3 * size, 4 * size, 4 * size + 1, 4 * size + 2]
            pieces = (
                np.split(np.array(mx.unflatten(x, 0, (heads, -1))), cuts, 1) for x in (grad, expected[name])
            )
            for part, ours, theirs in zip(FUSED, *pieces, strict=True):
                if theirs.size:
                    assert_close(ours, theirs, f"{name} {part}")
        else:
            assert_close(grad, expected[name], name)
