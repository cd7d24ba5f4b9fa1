"""Score a whole text, in windows or as one stream, and keep its loss by position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

from .data.batches import Batch, eval_batches
from .errors import UserError
from .evaluation import Metrics, Tally, evaluation_mode, score

if TYPE_CHECKING:
    from .data.stream import TokenStream
    from .models.config import ModelConfig
    from .models.triple import LanguageModel
    from .ops import PhraseIndex

# Tokens in one forward pass. A longer window goes through the cache in pieces, which bounds memory.
PASS_TOKENS = 4096
ATTENTION_PIECE = 512
# Attention's time grows with the square of the context, so a megabyte as one stream would take days.
MAX_ATTENTION_CONTEXT = 65_536

# Positions are pooled into ranges, four to each doubling: a single one is too noisy to read.
_EDGES = np.unique(np.round(2 ** np.arange(0, 48, 0.25)).astype(np.int64))
_POOLED_TOKENS = 256


class PositionLoss(NamedTuple):
    """The mean loss of the targets at positions `first` to `last`, counted from 1."""

    first: int
    last: int
    loss: float
    tokens: int


class TextScore(NamedTuple):
    metrics: Metrics
    by_position: list[PositionLoss]  # in the window, so a position is the length of a target's context
    by_offset: list[PositionLoss]  # in the text; the same as `by_position` for one stream


class _Curve:
    """Pools losses by position."""

    def __init__(self, length: int) -> None:
        self.length, self.nats, self.counts = length, np.zeros(len(_EDGES)), np.zeros(len(_EDGES), np.int64)

    def add(self, positions: np.ndarray, losses: np.ndarray) -> None:
        ranges = _EDGES.searchsorted(positions, side="right") - 1
        self.nats += np.bincount(ranges, losses, len(_EDGES))
        self.counts += np.bincount(ranges, minlength=len(_EDGES))

    def points(self) -> list[PositionLoss]:
        """Neighbouring ranges are joined until each holds enough targets for its mean to be read."""
        enough = min(_POOLED_TOKENS, self.counts.sum() / 16)
        filled = np.flatnonzero(self.counts).tolist()
        points, start = [], filled[0]
        for index in filled:
            pooled = slice(start, index + 1)
            count = int(self.counts[pooled].sum())
            if count >= enough or index == filled[-1]:
                last = min(int(_EDGES[index + 1]) - 1, self.length)
                points.append(
                    PositionLoss(int(_EDGES[start]), last, float(self.nats[pooled].sum() / count), count)
                )
                start = index + 1
        return points


def evaluate_text(
    model: LanguageModel,
    text: TokenStream,
    seq_len: int | None,
    progress: Callable[[int, int], None] | None = None,
    *,
    context: PhraseIndex | None = None,
) -> TextScore:
    """Score every target of a packed `text`, or of chats, once.

    With `seq_len`, in non-overlapping windows that each start from empty state. With None, as one stream
    with the state carried along. `progress` gets the tokens done and their total. The phrase lookup also
    reads `context`, which must not hold the text: `load_context` leaves it out when asked.
    """
    targets = len(text) - 1
    length = targets if seq_len is None else min(seq_len, targets)
    check_context(model.config, targets if seq_len is None else seq_len, length)
    tally = Tally(text.byte_lengths)
    by_position, by_offset = _Curve(length), _Curve(targets)
    done = 0
    with evaluation_mode(model):
        for batch, cache in _passes(model, text, length):
            losses, hits = score(model, batch, cache, context)
            tally.add(batch, losses, hits)
            scored = np.flatnonzero(batch.weights)
            columns = scored % batch.inputs.shape[1] if text.chats else (done + scored) % length
            by_position.add(columns + 1, losses.ravel()[scored])
            by_offset.add(done + scored + 1, losses.ravel()[scored])
            done += losses.size
            if progress:
                progress(min(done, targets), targets)
    return TextScore(tally.metrics(), by_position.points(), by_offset.points())


def evaluate_with_context(
    model: LanguageModel,
    text: TokenStream,
    seq_len: int,
    progress: Callable[[int, int], None] | None = None,
    *,
    context: PhraseIndex | None = None,
) -> Metrics:
    """A packed `text` with all the context that a model trained at `seq_len` can use.

    That is one stream, but attention and position tables fail past their trained length. So their layers read
    windows that overlap by half, and only the lookup reads the stream.
    """
    if model.config.takes_any_length:
        return evaluate_text(model, text, None, progress, context=context).metrics
    targets, lead = len(text) - 1, seq_len // 2
    stride, tally, cache = seq_len - lead, Tally(text.byte_lengths), model.make_cache()
    span = stride * max(1, PASS_TOKENS // seq_len)
    with evaluation_mode(model):
        for first in range(0, max(1, targets - lead), span):
            ids, scored = text.read(first, first + span + lead + 1)
            # Each window answers for its last `stride` tokens, and the text's first window for all.
            times = np.arange(lead if first else 0, len(ids) - 1)
            own = np.maximum(times - lead, 0) // stride
            windows = ids.take(np.arange(own[-1] + 1)[:, None] * stride + np.arange(seq_len), mode="clip")
            hidden = model.hidden(mx.array(windows))[mx.array(own), mx.array(times - own * stride)]
            batch = Batch(ids[None, times], ids[None, times + 1], scored[None, times + 1].astype(np.float32))
            tally.add(batch, *score(model, batch, cache, context, hidden[None]))
            if progress:
                progress(first + len(ids) - 1, targets)
    return tally.metrics()


def check_context(config: ModelConfig, asked: int, used: int) -> None:
    """Refuse a context of `asked` tokens past a position table, or of `used` past what attention can do."""
    config.check_length(asked)
    if config.attends and used > MAX_ATTENTION_CONTEXT:
        raise UserError(
            f"a context of {used:,} tokens is past the limit of {MAX_ATTENTION_CONTEXT:,} for attention, "
            "whose time grows with its square; score windows with a smaller --seq-len, or a shorter file"
        )


def _passes(model: LanguageModel, text: TokenStream, length: int) -> Iterator[tuple[Batch, list[Any] | None]]:
    """Each forward pass in the text's order: its batch, and the cache that it continues."""
    if text.chats:
        yield from ((batch, None) for batch in eval_batches(text, 16, length))
        return
    piece = ATTENTION_PIECE if model.config.attends else PASS_TOKENS
    if length <= piece:
        rows = min(PASS_TOKENS // max(length, 1), len(text) // max(length, 1) + 1)
        yield from ((batch, None) for batch in eval_batches(text, rows, length))
        return
    for window in range(0, len(text) - 1, length):
        cache = model.make_cache()
        for start in range(0, min(length, len(text) - 1 - window), piece):
            ids, scored = text.read(window + start, window + min(start + piece, length) + 1)
            yield Batch(ids[None, :-1], ids[None, 1:], scored[None, 1:].astype(np.float32)), cache
            # A piece with nothing to score is never evaluated, and neither is state that no logit reads.
            mx.eval([part.state for part in cache])
