"""Rows that are decoded together. Each step is launched before the tokens of the last are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

from . import sampler

if TYPE_CHECKING:
    from . import FinishReason
    from .sampling import Sampling
    from .step import Step

CLEAR_EVERY = 256


@dataclass(eq=False)
class Row:
    """One continuation. Setting its `finish_reason` ends it."""

    sampling: Sampling
    limit: int
    stop_ids: Sequence[int]
    alternatives: int | None = None  # how many to score beside each token; None scores nothing
    drawn: int = 0
    finish_reason: FinishReason | None = None
    seen: list[int] = field(default_factory=list)  # what the penalties can reach


class Draw(NamedTuple):
    row: Row
    token: int
    finish_reason: FinishReason | None  # "stop" if the token is no part of the text
    # The model's own log-probabilities: of the token, then of the likeliest ones in order.
    scores: list[tuple[int, float]]


class Batch:
    """Starts `rows` from one prompt, of which `cache` has read all but the last token."""

    _tokens: mx.array  # (B, 1) int32, as a search on the host reads them: drawn, and not yet given out
    _plain: list[mx.array | None]  # the logits behind them, for the rows that score

    def __init__(
        self, step: Step, cache: list[Any], prompt: list[int], rows: list[Row], seed: int, spared: list[int]
    ) -> None:
        self.rows, self._step, self._cache, self._spared = rows, step, cache, spared
        self._key, self._steps = mx.random.key(int(seed)), 0
        for row in rows:
            row.seen = prompt[-sampler.reach(row.sampling) - 1 : -1]
        last = mx.array([prompt[-1:]], mx.int32)
        scored = rows[0].alternatives is not None
        logits = step(last, cache, _temperatures(rows[:1]), scored, _sampled(rows[:1], ahead=0))
        if len(rows) > 1:
            self._select_cache([0] * len(rows))
            last, *logits = (mx.repeat(each, len(rows), axis=0) for each in (last, *logits))
        self._temperatures = _temperatures(rows)
        self._draw(logits, last, ahead=0)
        for row in rows:
            row.seen.append(prompt[-1])

    def extend(self, other: Batch) -> None:
        self._cache = _batched(self._cache)
        for part, more in zip(self._cache, _batched(other._cache), strict=True):
            part.extend(more)
        self.rows = self.rows + other.rows
        self._tokens = mx.concatenate([self._tokens, other._tokens])
        self._plain += other._plain
        self._temperatures = _temperatures(self.rows)

    def step(self) -> list[Draw]:
        """The next token of every row. Those that it ends leave the batch."""
        tokens, plain = self._tokens, self._plain
        if any(row.drawn + 1 < row.limit and not row.finish_reason for row in self.rows):
            scored = any(row.alternatives is not None for row in self.rows)
            drawn = _sampled(self.rows, ahead=1)
            self._draw(self._step(tokens, self._cache, self._temperatures, scored, drawn), tokens, ahead=1)
        draws = []
        ids: Any = tokens.tolist()
        for row, (token,), logits in zip(self.rows, ids, plain, strict=True):
            if row.finish_reason:
                continue
            row.drawn += 1
            if sampler.penalises(row.sampling):
                row.seen.append(token)
            if token in row.stop_ids or row.drawn >= row.limit:
                row.finish_reason = "stop" if token in row.stop_ids else "length"
            scores = [] if logits is None else _scores(logits, token, row.alternatives or 0)
            draws.append(Draw(row, token, row.finish_reason, scores))
        self._keep([index for index, row in enumerate(self.rows) if not row.finish_reason])
        self._steps += 1
        if self._steps % CLEAR_EVERY == 0:
            mx.clear_cache()
        return draws

    def _draw(self, outputs: list[mx.array], latest: mx.array, ahead: int) -> None:
        """Choose what follows `latest`, of which `ahead` tokens are reply that the rows have not counted."""
        chosen, start = [], 0
        for sampling, group in groupby(self.rows, lambda row: row.sampling):
            rows = list(group)
            logits = outputs[0] if len(rows) == len(self.rows) else outputs[0][start : start + len(rows)]
            if sampler.penalises(sampling):
                if self._step.mixes:
                    # The repetition penalty scales logits, and would spare a sure copy, whose own is 0.
                    logits = logits - logits.mean(axis=-1, keepdims=True)
                lasts = mx.split(latest[start : start + len(rows), 0], len(rows))
                logits = mx.concatenate(
                    [
                        sampler.penalise(one, sampling, row.seen, last, row.drawn + ahead)
                        for row, one, last in zip(rows, mx.split(logits, len(rows)), lasts, strict=True)
                    ]
                )
            tokens, self._key = sampler.choose(logits, sampling, self._key, self._spared, self._step.compiled)
            chosen.append(tokens)
            start += len(rows)
        self._tokens = mx.concatenate(chosen).astype(mx.int32)[:, None]
        self._plain = [
            None if row.alternatives is None else outputs[-1][index].astype(mx.float32)
            for index, row in enumerate(self.rows)
        ]
        # The whole state, or a part that no logit reads would pile up as a graph.
        mx.async_eval(self._tokens, self._plain, [part.state for part in self._cache])

    def _keep(self, indices: list[int]) -> None:
        if indices and len(indices) < len(self.rows):
            self._select_cache(indices)
            self._tokens, self._temperatures = self._tokens[indices], self._temperatures[indices]
            self._plain = [self._plain[index] for index in indices]
        self.rows = [self.rows[index] for index in indices]

    def _select_cache(self, indices: list[int]) -> None:
        self._cache = _batched(self._cache)
        for part in self._cache:
            part.filter(indices)


def _batched(cache: list[Any]) -> list[Any]:
    """mlx-lm keeps the keys and values of several rows in another class than those of one."""
    return [part if hasattr(part, "filter") else part.merge([part]) for part in cache]


def _temperatures(rows: list[Row]) -> mx.array:
    """(B, 1, 1). A greedy row takes the model's own logits, which are those at 1."""
    return mx.array([[[row.sampling.temperature or 1.0]] for row in rows])


def _sampled(rows: list[Row], ahead: int) -> list[int]:
    """How many tokens each row has sampled. Rows that are all greedy give none, and the step is shorter."""
    samples = [bool(row.sampling.temperature) for row in rows]
    return [(row.drawn + ahead) * own for row, own in zip(rows, samples, strict=True)] if any(samples) else []


def _scores(logits: mx.array, token: int, alternatives: int) -> list[tuple[int, float]]:
    values = np.array(logits, np.float64)
    values -= np.logaddexp.reduce(values)
    likeliest = np.argsort(-values, kind="stable")[:alternatives].tolist() if alternatives else []
    return [(index, float(values[index])) for index in (token, *likeliest)]
