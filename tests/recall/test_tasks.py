"""Each task's answers, checked by a solver that reads only the tokens."""

import numpy as np
import pytest

from mlx_triple.data.recall_tasks import ANSWER, BOS, QUERY, SEP, TASKS


def samples(name, count=60):
    task, random = TASKS[name], np.random.default_rng(0)
    for index in range(count):
        pairs = int(random.integers(1, min(task.max_pairs, 40) + 1))
        length = task.shortest(pairs) + (int(random.integers(100)) if index % 3 else 0)
        sample = task.sample(random, length, pairs)
        assert len(sample.tokens) == length
        assert 0 <= sample.tokens.min() <= sample.tokens.max() < task.vocab_size
        yield sample, pairs


@pytest.mark.parametrize("name", ["paper", "needle", "multikey-needle", "variable-tracking"])
def test_the_answer_follows_from_the_statements(name):
    for (tokens, positions, targets), pairs in samples(name):
        assert (tokens[0], tokens[-3], tokens[-1]) == (BOS, QUERY, ANSWER)
        known = {}
        for end in np.flatnonzero(tokens == SEP):
            left, right = tokens[end - 2 : end]
            assert left not in known
            known[left] = known.get(right, right)
        assert len(known) == pairs * (3 if name == "variable-tracking" else 1)
        assert (positions.tolist(), targets.tolist()) == ([len(tokens) - 1], [known[tokens[-2]]])
        if name == "variable-tracking":
            assert tokens[np.flatnonzero(tokens == tokens[-2])[0] + 1] != targets[0]


def test_each_mqar_key_returns_exactly_once():
    for (tokens, positions, targets), pairs in samples("mqar"):
        keys, values = tokens[: 2 * pairs].reshape(-1, 2).T
        assert 1 <= keys.min() <= keys.max() < 4096 <= values.min()
        assert len(set(values)) == pairs
        assert (positions % 2 == 0).all()
        for key, value, position, target in zip(keys, values, positions, targets, strict=True):
            assert np.flatnonzero(tokens == key)[1:].tolist() == [position]
            assert target == value
