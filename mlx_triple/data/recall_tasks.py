"""Synthetic recall tasks. Each is a pure function from a random generator to one scored sample."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import UserError

BOS, SEP, QUERY, ANSWER = 1, 2, 3, 4


class Sample(NamedTuple):
    tokens: np.ndarray  # (length,)
    positions: np.ndarray  # the positions that are scored
    targets: np.ndarray  # the answer at each; it is never fed back


class Task(NamedTuple):
    sample: Callable[[np.random.Generator, int, int], Sample]  # (generator, length, pairs)
    vocab_size: int
    seq_len: int
    pairs: int
    max_pairs: int
    shortest: Callable[[int], int]  # the length that a number of pairs needs
    ruler: bool = False  # a token-level form of a RULER task, whose scores do not compare with RULER's

    def check(self, length: int, pairs: int, length_flag: str, pairs_flag: str) -> None:
        if self.max_pairs == 1 and pairs > 1:
            raise UserError(f"this task has one pair; multikey-needle takes {pairs_flag} {pairs}")
        if not 1 <= pairs <= self.max_pairs:
            raise UserError(f"this task takes 1 to {self.max_pairs} pairs, not {pairs_flag} {pairs}")
        if length < self.shortest(pairs):
            raise UserError(
                f"{pairs} pairs need a length of {self.shortest(pairs)} or more, not {length}: "
                f"raise {length_flag} or lower {pairs_flag}"
            )


def _draw(random: np.random.Generator, first: int, last: int, count: int) -> np.ndarray:
    """Distinct tokens from first..last, both included."""
    return first + random.choice(last - first + 1, count, replace=False)


def _ask(tokens: np.ndarray, key: int, answer: int) -> Sample:
    tokens[0], tokens[-3:] = BOS, (QUERY, key, ANSWER)
    return Sample(tokens, np.array([len(tokens) - 1]), np.array([answer]))


def paper(random: np.random.Generator, length: int, pairs: int) -> Sample:
    """BOS 7 15 SEP 9 13 SEP ...filler... QUERY 9 ANSWER → 13"""
    keys, values = _draw(random, 5, 12, pairs), _draw(random, 13, 20, pairs)
    tokens = random.integers(21, 31, length)
    tokens[1 : 1 + 3 * pairs] = np.stack([keys, values, np.full(pairs, SEP)], axis=1).ravel()
    asked = random.integers(pairs)
    return _ask(tokens, keys[asked], values[asked])


def mqar(random: np.random.Generator, length: int, pairs: int) -> Sample:
    """17 5000 80 6000 ...filler... 80 (→ 6000) ...filler... 17 (→ 5000), after Arora et al. (2023).

    Unlike theirs, the filler holds none of the sample's keys, so that every answer is unambiguous.
    """
    keys, values = _draw(random, 1, 4095, pairs), _draw(random, 4096, 8191, pairs)
    tokens = random.choice(np.delete(np.arange(8192), keys), length)
    tokens[: 2 * pairs] = np.stack([keys, values], axis=1).ravel()
    odds = np.arange(1, (length - 2 * pairs) // 2 + 1) ** -0.99
    positions = 2 * pairs + 2 * random.choice(len(odds), pairs, replace=False, p=odds / odds.sum())
    tokens[positions] = keys
    return Sample(tokens, positions, values)


def _haystack(random: np.random.Generator, length: int, statements: np.ndarray) -> np.ndarray:
    """Filler with each (left, right) of `statements` at a random depth, in order, as left right SEP."""
    tokens = random.integers(192, 256, length)
    count = len(statements)
    starts = 1 + np.sort(random.choice(length - 4 - 2 * count, count, replace=False)) + 2 * np.arange(count)
    tokens[starts], tokens[starts + 1], tokens[starts + 2] = *statements.T, SEP
    return tokens


def needle(random: np.random.Generator, length: int, pairs: int) -> Sample:
    """BOS ...filler... 40 150 SEP ...filler... QUERY 40 ANSWER → 150. Further pairs are distractors."""
    keys, values = _draw(random, 8, 127, pairs), _draw(random, 128, 191, pairs)
    asked = random.integers(pairs)
    return _ask(_haystack(random, length, np.stack([keys, values], axis=1)), keys[asked], values[asked])


def variable_tracking(random: np.random.Generator, length: int, pairs: int) -> Sample:
    """BOS ... 40 150 SEP ... 61 40 SEP ... 9 61 SEP ... QUERY 9 ANSWER → 150, for x = 150, y = x, z = y.

    There are `pairs` such chains, interleaved. The query names the last variable of one.
    """
    names, values = _draw(random, 8, 127, 3 * pairs).reshape(pairs, 3), _draw(random, 128, 191, pairs)
    chains = np.stack([names, np.column_stack([values, names[:, :-1]])], axis=2).reshape(-1, 2)
    turns = np.sort(random.random((pairs, 3)), axis=1).ravel().argsort()
    asked = random.integers(pairs)
    return _ask(_haystack(random, length, chains[turns]), names[asked, -1], values[asked])


TASKS = {
    "paper": Task(paper, 64, 128, 4, 8, lambda pairs: 3 * pairs + 4),
    "mqar": Task(mqar, 8192, 256, 64, 4095, lambda pairs: 4 * pairs),
    "needle": Task(needle, 256, 128, 1, 1, lambda pairs: 3 * pairs + 4, ruler=True),
    "multikey-needle": Task(needle, 256, 128, 4, 64, lambda pairs: 3 * pairs + 4, ruler=True),
    "variable-tracking": Task(variable_tracking, 256, 128, 2, 40, lambda pairs: 9 * pairs + 4, ruler=True),
}
