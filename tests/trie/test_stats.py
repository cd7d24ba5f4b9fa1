import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from mlx_triple import UserError
from mlx_triple.trie import corpus_trie, suffixes
from mlx_triple.trie.corpus_trie import CorpusTrie
from mlx_triple.trie.stats import trie_stats
from tests.trie.brute_force import BruteTrie, random_corpus


@pytest.fixture(scope="module")
def shakespeare(shared_data):
    return np.fromfile(shared_data / "tinyshakespeare" / "input.txt", np.uint8)


@pytest.mark.parametrize(
    ("depth", "counts", "mean", "sharing"),
    [
        (8, (845_539, 1_545_081, 999_613), 6.8243, 5.775),
        (16, (1_607_927, 9_313_896, 2_100_481), 9.2101, 1.916),
        (32, (1_666_214, 27_046_236, 2_225_615), 9.7063, 1.320),
    ],
)
def test_published_counts(shakespeare, depth, counts, mean, sharing):
    stats = trie_stats(CorpusTrie([shakespeare], depth))
    assert (stats.radix_nodes, stats.events, stats.decision_events) == counts
    assert (round(stats.mean_d_split, 4), round(stats.window_tokens_per_event, 3)) == (mean, sharing)
    if depth == 32:
        shares = [round(100 * stats.events_by_buffer[buffer] / stats.events, 3) for buffer in (0, 2, 5, 15)]
        assert shares == [8.229, 16.459, 28.792, 69.402]
        assert round(stats.window_tokens_by_buffer[0] / stats.window_tokens_by_buffer[-1], 3) == 0.305


def test_published_counts_of_the_first_100_000_bytes(shakespeare):
    stats = trie_stats(CorpusTrie([shakespeare[:100_000]], 32))
    assert (stats.radix_nodes, stats.events) == (148_951, 2_596_401)
    assert (round(stats.mean_d_split, 3), round(stats.predicted_d_split, 2)) == (7.943, 8.30)


def test_agrees_with_a_brute_force_trie(monkeypatch):
    monkeypatch.setattr(suffixes, "BLOCK", 16)
    for seed in range(200):
        segments, depth = random_corpus(seed)
        stats, brute = trie_stats(CorpusTrie(segments, depth)), BruteTrie(segments, depth)
        splits = [brute.d_split(node) for node in brute.next if len(node) == depth and brute.mass(node) == 1]
        assert (stats.radix_nodes, stats.events) == (len(brute.radix_nodes), len(brute.events)), seed
        assert stats.decision_events == len(brute.within(0)), seed
        assert stats.events_by_buffer == [len(brute.within(buffer)) for buffer in range(depth)], seed
        assert stats.window_tokens_by_buffer[0] == sum(map(brute.mass, brute.within(0))), seed
        assert stats.d_split_counts == [splits.count(split) for split in range(depth + 1)], seed
        assert stats.mean_d_split == (pytest.approx(np.mean(splits)) if splits else None), seed
        if stats.entropy_order:
            nodes = [node for node in brute.next if len(node) == stats.entropy_order]
            nats = np.average(list(map(brute.entropy, nodes)), weights=list(map(brute.mass, nodes)))
            assert stats.measured_entropy == pytest.approx(nats / math.log(2)), seed


def test_finds_the_split_of_any_window():
    for seed in range(150):
        segments, depth = random_corpus(seed)
        tokens = np.concatenate(segments)
        # These wrap around and cross segments, so some are not in the trie.
        windows = tokens.take(np.arange(len(tokens))[:, None] + np.arange(depth), mode="wrap")
        windows[::7, -1] = 99
        brute = BruteTrie(segments, depth)
        expected = [min(brute.d_split(tuple(window)), depth + 1) for window in windows.tolist()]
        assert CorpusTrie(segments, depth).find_split(windows).tolist() == expected, seed


@pytest.mark.parametrize("vocabulary", [255, 256, 300, 70_000])
def test_wide_vocabularies(vocabulary):
    random = np.random.default_rng(0)
    tokens = np.concatenate([random.permutation(vocabulary), random.integers(250, 255, 500)])
    trie = CorpusTrie([3 * tokens], 3)
    windows = trie.windows(np.flatnonzero(trie.length == 3), 4)
    expected = sorted(np.lib.stride_tricks.sliding_window_view(3 * tokens, 4).tolist())
    assert windows.tolist() == expected
    assert sorted(trie.nodes(1)[1]) == sorted(n for n in Counter(tokens[:-1].tolist()).values() if n > 1)


def test_measured_entropy_of_a_known_source():
    # Each step goes up by 1 or by 2: one bit a token given the last one, though three bits given nothing.
    walk = np.cumsum(np.random.default_rng(0).integers(1, 3, 50_000)) % 8
    stats = trie_stats(CorpusTrie([walk], 32))
    assert stats.measured_entropy == pytest.approx(1, abs=0.05)
    assert stats.predicted_d_split_measured == pytest.approx(stats.mean_d_split, rel=0.1)


@pytest.mark.parametrize("vocabulary", [1, 60, 6400, 200_000])
def test_under_40_bytes_a_token(vocabulary):
    tokens = np.random.default_rng(0).integers(0, vocabulary, 500_000, dtype=np.uint32)
    tracemalloc.start()
    try:
        trie_stats(CorpusTrie([tokens], 32))
        assert tracemalloc.get_traced_memory()[1] < 40 * len(tokens)
    finally:
        tracemalloc.stop()


def test_refusals(monkeypatch):
    for segments in ([], [np.array([1]), np.array([2])]):
        with pytest.raises(UserError, match="too short"):
            CorpusTrie(segments, 4)
    with pytest.raises(UserError, match="depth must be"):
        CorpusTrie([np.arange(9)], 0)
    monkeypatch.setattr(corpus_trie, "MAX_TOKENS", 5)
    with pytest.raises(UserError, match="does not fit"):
        CorpusTrie([np.arange(9)], 4)
