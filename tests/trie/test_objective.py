import itertools
import tracemalloc
from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from mlx_triple import ARCHITECTURES, UserError, build_model
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import Recipe
from mlx_triple.trie import suffixes
from mlx_triple.trie.config import TrieConfig
from mlx_triple.trie.corpus_trie import CorpusTrie
from mlx_triple.trie.objective import MAX_WIDTHS, TrieSource, bucket_widths
from mlx_triple.trie.weights import EventWeights
from tests.trie.brute_force import BruteTrie, random_corpus

VOCAB = 12
WEIGHTINGS = [
    {"mass_weight": mass, "entropy_weight": entropy, "joint_mass": joint}
    for mass in ("off", "log", "sqrt", "linear")
    for entropy in (0.0, 1.0)
    for joint in ("off", "exact", "aggregate")
    if mass != "off" or joint == "off"
]
TEXT = [np.random.default_rng(0).integers(0, 3, size) for size in (50, 20)]


def make(segments=TEXT, depth=6, batch_size=8, seed=0, **options):
    return TrieSource(CorpusTrie(segments, depth), TrieConfig("trie", **options), VOCAB, batch_size, seed)


def terms_of(step):
    terms = Counter()
    for batch in step.batches:
        for row, position in np.argwhere(batch.weights):
            node = tuple(batch.inputs[row, : position + 1].tolist())
            terms[node, int(batch.targets[row, position])] += float(batch.weights[row, position])
    return terms


def first_tokens(source, steps):
    return [int(next(iter(source.step(index).batches)).inputs[0, 0]) for index in steps]


def test_a_super_epoch_holds_each_event_once_with_its_weight(monkeypatch):
    monkeypatch.setattr(suffixes, "BLOCK", 16)
    for seed in range(120):
        segments, depth = random_corpus(seed)
        brute = BruteTrie(segments, depth)
        if not brute.events:
            continue
        options = {"decision_buffer": [None, 0, 2][seed % 3], "group_prefix": seed % 7 % (depth + 1)}
        source = make(segments, depth, 1 + seed % 9, **WEIGHTINGS[seed % len(WEIGHTINGS)], **options)
        whole = Counter()
        for index in range(source.steps_per_epoch):
            step = source.step(index)
            terms, prefix = terms_of(step), options["group_prefix"]
            assert step.total_weight == pytest.approx(terms.total(), rel=1e-6), seed
            assert len({node[:prefix] for node, _ in terms if len(node) >= prefix}) <= 1, seed
            whole.update(terms)
        assert dict(whole) == pytest.approx(brute.terms(source.config, VOCAB), rel=1e-5), seed


def node_sum(model, terms):
    """The objective as defined: the model reads each node's own prefix, and no further."""
    total = 0
    for size in {len(node) for node, _ in terms}:
        nodes, tokens, factors = zip(
            *((*term, f) for term, f in terms.items() if len(term[0]) == size), strict=True
        )
        logits = model(mx.array(nodes))[:, -1]
        total += (nn.losses.cross_entropy(logits, mx.array(tokens)) * mx.array(np.array(factors))).sum()
    return total / sum(terms.values())


@pytest.mark.parametrize(
    ("arch", "options"),
    [("transformer-modern", options) for options in WEIGHTINGS]
    + [(arch, {**WEIGHTINGS[6], "decision_buffer": 0}) for arch in ARCHITECTURES],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_the_loop_follows_the_gradient_of_the_sum_over_nodes(uncompiled, monkeypatch, arch, options):
    mx.random.seed(0)
    model = build_model(arch, vocab_size=VOCAB, d_model=8, layers=1, heads=2, state_dim=4, dropout=0.0)
    source = make(depth=4, batch_size=40, group_prefix=0, **options)
    terms = BruteTrie(TEXT, 4).terms(source.config, VOCAB)
    loss, expected = nn.value_and_grad(model, node_sum)(model, terms)

    # The lookup's blend with the network's own loss is no part of the objective.
    monkeypatch.setattr("mlx_triple.training.loss.NETWORK_SHARE", 0)
    trainer, seen = Trainer(model, Recipe(iters=1, grad_clip=0), source), []
    flatten = trainer.optimizer.flatten
    monkeypatch.setattr(trainer.optimizer, "flatten", lambda grads: seen.append(grads) or flatten(grads))
    (result,) = trainer.run()
    assert result.loss == pytest.approx(float(loss), rel=1e-5)
    found = dict(tree_flatten(tree_map(lambda *parts: sum(parts), *seen)))
    for name, gradient in tree_flatten(expected):
        np.testing.assert_allclose(found[name], gradient, rtol=1e-4, atol=1e-5, err_msg=name)


def test_published_joint_mass(shared_data):
    trie = CorpusTrie([np.fromfile(shared_data / "tinyshakespeare" / "input.txt", np.uint8)], 32)
    weights = EventWeights(trie, TrieConfig("trie", mass_weight="linear", joint_mass="exact"), 65)
    # Under linear weighting a window's weight is its node's S. Each node counts once, at its first row.
    rows = np.flatnonzero((trie.common < 16) & (trie.kept >= 16))
    joint = np.concatenate([weights(part, 16)[:, -1] for part in np.array_split(rows, 64)])
    assert (round(float(joint.mean()), 4), joint.max()) == (1.4766, 236)


def test_a_step_depends_on_its_index_and_the_seed_alone():
    options = {"group_prefix": 2, "subtree_dropout": 0.4, "decision_buffer": 1}
    source = make(**options)
    in_order = [terms_of(source.step(index)) for index in range(30)]
    assert [terms_of(make(**options).step(index)) for index in (29, 3, 17)] == [
        in_order[i] for i in (29, 3, 17)
    ]
    assert terms_of(source.step(3)) == in_order[3]
    assert [terms_of(make(seed=1, **options).step(index)) for index in range(10)] != in_order[:10]


def test_each_super_epoch_has_its_own_order():
    source = make([np.arange(200) % VOCAB])
    first, second = (first_tokens(source, range(start, start + VOCAB)) for start in (0, VOCAB))
    assert sorted(first) == sorted(second) == list(range(VOCAB))
    assert first != second


def test_subtree_dropout_skips_whole_first_tokens():
    source = make([np.random.default_rng(0).integers(0, 4, 400)], group_prefix=2, subtree_dropout=0.25)
    assert source.steps_in(400) / 400 == pytest.approx(0.75 * 16, rel=0.05)
    for epoch in range(6):
        steps = range(source.steps_in(epoch), source.steps_in(epoch + 1))
        assert set(Counter(first_tokens(source, steps)).values()) == {4}
    assert make(subtree_dropout=0.999).steps_in(5) == 5


def test_decision_only_training_computes_few_tokens_in_few_shapes(shared_data):
    text = [np.fromfile(shared_data / "tinyshakespeare" / "input.txt", np.uint8, 100_000)]
    source = make(text, 32, 128, decision_buffer=0)
    shapes = [batch.inputs.shape for i in range(source.steps_per_epoch) for batch in source.step(i).batches]
    assert sum(rows * width for rows, width in shapes) < 32 * 100_000 / 2.5
    assert len({width for _, width in shapes}) <= MAX_WIDTHS
    assert len(set(shapes)) <= 3 * MAX_WIDTHS
    assert make(text, 32, 128).widths == [32]


def test_bucket_widths_pad_little():
    def padded(counts, widths):
        return sum(counts[n] * min(w for w in widths if w >= n) for n in range(1, len(counts)))

    for seed in range(10):
        counts = np.random.default_rng(seed).integers(1, 100, 11)
        least = min(
            padded(counts, [*rest, 10]) for rest in itertools.combinations(range(1, 10), MAX_WIDTHS - 1)
        )
        assert padded(counts, bucket_widths(counts)) <= 1.03 * least


def test_memory_does_not_grow_with_the_group(monkeypatch):
    monkeypatch.setattr(suffixes, "BLOCK", 1024)
    peaks = []
    for size in (3000, 24_000):
        source = make([np.random.default_rng(0).integers(0, 4, size)], 16, 128, group_prefix=0)
        tracemalloc.start()
        assert max(batch.inputs.size for batch in source.step(0).batches) == 16 * 128
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_refusals(monkeypatch):
    with pytest.raises(UserError, match="it has no events"):
        make([np.arange(4)])
    monkeypatch.setattr("mlx_triple.trie.weights.BYTES_PER_NODE", 2**50)
    with pytest.raises(UserError, match="remove the duplicates"):
        make()
