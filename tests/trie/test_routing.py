import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_triple import ARCHITECTURES, UserError, build_model, make_config
from mlx_triple.training.batch import Batch, Step
from mlx_triple.trie.config import TrieConfig
from mlx_triple.trie.corpus_trie import CorpusTrie
from mlx_triple.trie.objective import TrieSource
from mlx_triple.trie.routed_model import routed
from mlx_triple.trie.routing import RoutedWindows, key_share
from tests.trie.brute_force import BruteTrie

pytestmark = pytest.mark.usefixtures("uncompiled")

TEXT = [np.random.default_rng(0).integers(0, 3, 60)]
WIDTH, DEPTH = 8, 6
ROUTINGS = [
    {"routing": "static", "routing_depth": 3},
    {"routing": "per-leaf"},
    {"routing": "soft", "routing_depth": 3, "routing_sharpness": 0.7},
    {"routing": "per-layer", "routing_depth": [2, 4]},
]


class Windows:
    def step(self, index):
        tokens = np.lib.stride_tricks.sliding_window_view(TEXT[0], DEPTH + 1)[index::9].astype(np.int32)
        return Step([Batch(tokens[:, :-1], tokens[:, 1:], np.ones((len(tokens), DEPTH), np.float32))], 1.0)


def routed_batches(objective, **options):
    config, trie = TrieConfig(objective, **options), CorpusTrie(TEXT, DEPTH)
    source = (
        TrieSource(trie, config, 3, 8, 0) if objective == "trie" else RoutedWindows(Windows(), config, trie)
    )
    return list(source.step(1).batches)


def test_shares_by_depth():
    def shares(**options):
        found = key_share(TrieConfig(**options), (2, 4), np.array([1, 3]))
        assert found.dtype == np.float32
        return found

    assert shares(routing="static", routing_depth=2).tolist() == [[[1, 1, 0, 0]] * 2]
    assert shares(routing="per-leaf").tolist() == [[[1, 0, 0, 0], [1, 1, 1, 0]]]
    assert shares(routing="per-layer", routing_depth="0,3")[:, 0].tolist() == [[0, 0, 0, 0], [1, 1, 1, 0]]
    margins = np.array([1, 0, -1, -2])
    assert shares(routing="soft", routing_depth=2)[0, 1] == pytest.approx(1 / (1 + np.exp(-margins)))
    soft_leaves = shares(routing="per-leaf", routing_sharpness=2.0)
    assert soft_leaves[0, 1] == pytest.approx(1 / (1 + np.exp(-2 * (margins + 1))))
    assert key_share(TrieConfig(), (2, 4), None) is None


@pytest.mark.parametrize("objective", ["windows", "trie"])
def test_per_leaf_routing_sends_decisions_to_the_keys(objective):
    brute = BruteTrie(TEXT, DEPTH)
    for batch in routed_batches(objective, routing="per-leaf"):
        for row, position in np.argwhere(batch.weights):
            node = tuple(batch.inputs[row, : position + 1].tolist())
            assert batch.key_share[0, row, position] == (len(node) <= brute.d_split(node))


def gradients(model, batch, share):
    def loss(model):
        with routed(model, None if share is None else mx.array(share)):
            hidden = model.hidden(mx.array(batch.inputs))
        losses = nn.losses.cross_entropy(model.head(hidden), mx.array(batch.targets))
        return (losses * mx.array(batch.weights)).sum()

    value, found = nn.value_and_grad(model, loss)(model)
    return float(value), {name: np.array(gradient) for name, gradient in tree_flatten(found)}


def with_keys(arch, **shape):
    query = "token" if arch == "triple" else None
    return build_model(arch, d_model=WIDTH, heads=2, state_dim=4, key_dim=4, query=query, **shape)


def small_model(arch):
    mx.random.seed(0)
    model = with_keys(arch, vocab_size=3, layers=2)
    # At the initial weights, key gradients are too small to tell from rounding.
    model.apply(lambda weight: weight + 0.3 * mx.random.normal(weight.shape))
    return model


def assert_close(found, expected, name):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if make_config(arch).has_keys_and_values])
def test_only_key_and_value_weights_change(arch):
    model, batch = small_model(arch), routed_batches("trie", routing="per-leaf")[0]
    (loss, plain), (routed_loss, routed) = (
        gradients(model, batch, share) for share in (None, batch.key_share)
    )
    assert routed_loss == pytest.approx(loss, rel=1e-5)
    changed = 0
    for name in plain:
        if name.endswith(".qkv.weight"):
            assert_close(routed[name][:WIDTH], plain[name][:WIDTH], name)
        if name.endswith((".qkv.weight", ".key.weight", ".value.weight")):
            changed += not np.allclose(routed[name], plain[name], atol=1e-3)
        else:
            assert_close(routed[name], plain[name], name)
    assert changed


class Tapped(nn.Module):
    """A projection with a zero added to its output, whose gradient is each position's own."""

    def __init__(self, linear, seen):
        super().__init__()
        self.linear, self.record = linear, seen.append
        self.tap = mx.zeros((8, DEPTH, len(linear.weight)))

    def __call__(self, x):
        self.record(x)
        return self.linear(x) + self.tap[: len(x)]


@pytest.mark.parametrize("objective", ["windows", "trie"])
@pytest.mark.parametrize("options", ROUTINGS, ids=lambda options: options["routing"])
def test_attention_weights_take_each_positions_share(objective, options):
    model, batch = small_model("transformer"), routed_batches(objective, **options)[0]
    _, routed = gradients(model, batch, batch.key_share)
    seen = []
    for block in model.layers:
        block.mixer.qkv = Tapped(block.mixer.qkv, seen)
    _, tapped = gradients(model, batch, None)
    for layer, inputs in enumerate(seen):
        share, name = batch.key_share[layer % len(batch.key_share)], f"layers.{layer}.mixer.qkv"
        shares = np.repeat(np.stack([np.ones_like(share), share, 1 - share], -1), WIDTH, -1)
        cotangents = tapped[f"{name}.tap"][: len(share)] * shares
        assert_close(routed[f"{name}.weight"], np.einsum("bto,bti->oi", cotangents, np.array(inputs)), name)


@pytest.mark.parametrize("arch", ["gated-hybrid", "assoc-sum", "triple"])
def test_retrieval_weights_take_each_entrys_share(arch):
    """With no repeated token, the unrouted gradient splits into one outer product for each entry."""
    mx.random.seed(0)
    model = with_keys(arch, vocab_size=DEPTH, layers=1)
    model.apply(lambda weight: weight + 0.3 * mx.random.normal(weight.shape))
    tokens = np.array([[3, 0, 5, 1, 4, 2]], np.int32)
    batch = Batch(tokens, tokens[:, ::-1].copy(), np.ones(tokens.shape, np.float32))
    share = key_share(TrieConfig(routing="soft", routing_depth=3), tokens.shape, None)
    (_, plain), (_, routed) = gradients(model, batch, None), gradients(model, batch, share)

    # Entry i, written at position i, has the key of token i - 1 and the value of token i.
    embedded, share = np.array(model.embed.weight, np.float64)[tokens[0]], share[0, 0, 1:]
    for part, inputs, shares in [("key", embedded[:-1], share), ("value", embedded[1:], 1 - share)]:
        (name,) = (name for name in plain if name.endswith(f"retrieval.{part}.weight"))
        cotangents = plain[name] @ np.linalg.pinv(inputs)
        assert np.abs(cotangents).max() > 1e-3
        assert_close(routed[name], cotangents * shares @ inputs, name)


def test_models_without_keys_and_values_are_refused():
    with pytest.raises(UserError, match="triple-latent has neither"):
        TrieConfig(routing="per-leaf").check_model(make_config("triple-latent"))
    with pytest.raises(UserError, match="each of the 3 layers"):
        TrieConfig(routing="per-layer", routing_depth="7,11").check_model(
            make_config("transformer", layers=3)
        )
