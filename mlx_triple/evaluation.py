"""Score a model on batches: loss, bits per byte, perplexity and accuracy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import mlx.core as mx
import numpy as np

from .errors import UserError
from .models.cache import State
from .models.phrases import Prediction
from .ops import Matches, PhraseIndex
from .ops.activations import log_softmax
from .ops.lookup_plain import pick

if TYPE_CHECKING:
    from .data.batches import Batch
    from .models.triple import LanguageModel

# The most logits that exist at once: 64 MB in float32, whatever the batch and the vocabulary.
MAX_LOGITS = 1 << 24


class Metrics(NamedTuple):
    loss: float  # nats a token
    bits_per_byte: float  # NaN when the targets' byte lengths are unknown
    perplexity: float
    accuracy: float  # the share of targets that were the likeliest token
    tokens: int  # targets scored


@dataclass
class Tally:
    """Running sums, in float64 so that a long file loses no precision."""

    byte_lengths: np.ndarray | None = None
    nats: float = 0.0
    correct: float = 0.0
    weight: float = 0.0
    bytes: float = 0.0
    tokens: int = 0

    def add(self, batch: Batch, losses: np.ndarray, hits: np.ndarray) -> None:
        scored = batch.weights > 0
        weights = batch.weights[scored].astype(np.float64)
        self.nats += float(weights @ losses[scored])
        self.correct += float(weights @ hits[scored])
        self.weight += float(weights.sum())
        self.tokens += len(weights)
        if self.byte_lengths is not None:
            self.bytes += float(weights @ self.byte_lengths[batch.targets[scored]])

    def metrics(self) -> Metrics:
        if not self.tokens:
            raise UserError("there is nothing to score: the data holds no target token")
        loss = self.nats / self.weight
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(loss))
        bits_per_byte = self.nats / math.log(2) / self.bytes if self.bytes else math.nan
        return Metrics(loss, bits_per_byte, perplexity, self.correct / self.weight, self.tokens)


@contextmanager
def evaluation_mode(model: LanguageModel) -> Iterator[None]:
    """Switch dropout off, and put the model's mode back afterwards."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def predictions(
    model: LanguageModel,
    batch: Batch,
    cache: list[Any] | None = None,
    context: PhraseIndex | None = None,
    hidden: mx.array | None = None,
) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], Prediction]]:
    """Places of scored targets in `batch.targets` and their predictions, a bounded number at a time."""
    tokens, most = mx.array(batch.inputs), max(1, MAX_LOGITS // model.config.vocab_size)
    matches = model.search(tokens, cache, context)
    hidden = model.hidden(tokens, cache) if hidden is None else hidden
    rows, columns = np.nonzero(batch.weights > 0)
    times = columns if batch.positions is None else batch.positions[rows, columns]
    if matches is None:
        for start in range(0, len(rows), most):
            part = slice(start, start + most)
            logits = model.head(hidden[mx.array(rows[part]), mx.array(times[part])])
            yield (rows[part], columns[part]), Prediction(logits.astype(mx.float32))
        return
    # The lookup needs the network's loss at every input, scored or not, and in order.
    state = model.lookup_state(tokens, cache) if cache else State.holding(model.phrases.slots)
    step = max(1, most // len(tokens))
    for start in range(0, tokens.shape[1], step):
        span = slice(start, start + step)
        own = Matches(*(part[:, span] for part in matches))
        whole = model.phrases.predict(
            tokens[:, span], hidden[:, span], model.head(hidden[:, span]), own, state
        )
        inside = (start <= times) & (times < span.stop)
        at = mx.array(rows[inside]), mx.array(times[inside] - start)
        if inside.any():
            yield (rows[inside], columns[inside]), Prediction(*(part[at] for part in cast(Any, whole)))
        mx.eval(state.read(model.phrases.slots))


def score(
    model: LanguageModel,
    batch: Batch,
    cache: list[Any] | None = None,
    context: PhraseIndex | None = None,
    hidden: mx.array | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each target's loss in nats and whether it was the likeliest token, both shaped as `batch.targets`.

    Targets of weight zero get zeros. `hidden` is the layers' output, if the caller has run them.
    """
    losses = np.zeros(batch.targets.shape, np.float32)
    hits = np.zeros(batch.targets.shape, bool)
    for at, prediction in predictions(model, batch, cache, context, hidden):
        logits, targets = prediction.logits(), mx.array(batch.targets[at])
        loss = -pick(logits if prediction.tokens is not None else log_softmax(logits), targets[:, None])[:, 0]
        hit = mx.argmax(logits, axis=-1) == targets
        mx.eval(loss, hit)
        losses[at], hits[at] = np.array(loss), np.array(hit)
    return losses, hits


def evaluate(
    model: LanguageModel, batches: Iterable[Batch], byte_lengths: np.ndarray | None = None
) -> Metrics:
    """Score every batch from empty state. `byte_lengths` holds each token id's length in bytes of text."""
    tally = Tally(byte_lengths)
    with evaluation_mode(model):
        for batch in batches:
            tally.add(batch, *score(model, batch))
    return tally.metrics()
