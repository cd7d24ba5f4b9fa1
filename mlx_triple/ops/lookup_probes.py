"""The calls on which the phrase lookup's kernels must agree with the plain path before they are used."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from .activations import log_softmax
from .lookup_plain import BUCKETS, FEATURES, LONGEST, SCORER_UNITS
from .selfcheck import Probe, normal

VOCABULARY = 259


def matches(*shape: int) -> list[mx.array]:
    """Positions, lengths and tokens. Some places are empty, and several propose one token."""
    random = np.random.default_rng(0)
    lengths = random.choice([0, *BUCKETS], shape)
    parts = -(4 ** random.uniform(0, 9, shape)), lengths, 51 * random.integers(0, 6, shape)
    return [mx.array((part * (lengths > 0)).astype(np.int32)) for part in parts]


def clues(dtype: mx.Dtype, k: int, rows: int, sets: int = 1) -> list[mx.array]:
    """The arguments of `weigh` that follow the log-probabilities.

    A unit's sign, which rounding must not change, is that of its part from the hidden state.
    """
    found = matches(rows, sets * k)
    evidence = mx.abs(normal(found[0].shape, 1)) * 1.5 * mx.maximum(found[1], 1)
    shapes = [(FEATURES, SCORER_UNITS), (k, SCORER_UNITS), (len(BUCKETS), SCORER_UNITS), (1, SCORER_UNITS)]
    scorer = [normal(shape, 2 + seed) / 200 for seed, shape in enumerate(shapes)]
    scorer.append(normal((SCORER_UNITS - 1, 1), 6) / 16)
    of_hidden = mx.sign(normal((rows, SCORER_UNITS), 7)) / 2
    return [of_hidden.astype(dtype), *found, evidence, *(weight.astype(dtype) for weight in scorer)]


def _log_probs(*rows: int) -> mx.array:
    return log_softmax(2 * normal((*rows, VOCABULARY), 0))


def _forward(name: str, *arguments: Any) -> Probe:
    """The first argument is the one that a compiled call gets as its input."""
    first, *rest = arguments
    return Probe(f"{name}, forward only", lambda path, given: path(given, *rest), [first], backward=False)


def advance(batch: int, time: int, *, resumed: bool, width: int = 150) -> Probe:
    history, best = matches(batch, width)[2], matches(batch, 1, 3)[1] if resumed else None
    found, tokens = matches(batch, time, 24), matches(batch, time)[1]

    def call(path: Callable[..., Any], *found: mx.array) -> Any:
        return path(found, tokens, history, best)

    return Probe(f"{batch} × {time} tokens after {width:,}, forward only", call, found, backward=False)


def evidence(batch: int, time: int, *, resumed: bool) -> Probe:
    state = (_log_probs(batch), mx.abs(normal((batch, LONGEST - 1, 1), 1))) if resumed else (None, None)
    tokens, lengths = matches(batch, time)[2], matches(batch, time, 48)[1]
    return _forward(f"{batch} × {time} tokens", _log_probs(batch, time), tokens, lengths, *state)


def weigh(dtype: mx.Dtype, k: int, rows: int) -> Probe:
    log_probs, *rest = _log_probs(rows), *clues(dtype, k, rows, sets=2)

    def call(path: Callable[..., Any], log_probs: mx.array) -> mx.array:
        # The empty places would otherwise set the scale of the comparison.
        return mx.maximum(path(log_probs, *rest), -10)

    return Probe(f"{rows} tokens, with a context, forward only", call, [log_probs], backward=False)


def mix(count: int, rows: int, tempered: bool) -> Probe:
    temp = 0.5 + mx.abs(normal((rows, 1), 2)) if tempered else None
    return _forward(
        f"{rows} tokens", _log_probs(rows), matches(rows, count)[2], normal((rows, count), 1), temp
    )


def losses(rows: int, logits_dtype: mx.Dtype, dtype: mx.Dtype, k: int) -> Probe:
    of_hidden, *given = clues(dtype, k, rows)
    targets = mx.where(mx.arange(rows) % 3 > 0, given[2][:, 0], 7)

    def call(path: Callable[..., Any], logits: mx.array, of_hidden: mx.array, *scorer: mx.array) -> Any:
        return path(logits, targets, log_softmax(logits), of_hidden, *given[:4], *scorer)

    return Probe(
        f"{rows} tokens", call, [2 * normal((rows, VOCABULARY), 0, logits_dtype), of_hidden, *given[4:]]
    )
