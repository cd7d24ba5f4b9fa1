"""What a model does with one text: each token's loss and source, and how long the heads remember."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.context import Context, Paths, check_lookup, places_of, read_context
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..evaluation import MAX_LOGITS, evaluation_mode
from ..evaluation_text import ATTENTION_PIECE, check_context
from ..generation.streaming import TextStream
from ..models.triple import LanguageModel
from ..ops import Matches, PhraseIndex
from ..ops.activations import log_softmax
from ..ops.lookup_plain import pick
from ..support.plots import line_plot

MAX_TOKENS = 1_000_000
LAGS = 2 ** np.arange(9)  # at which memory is measured
MEMORY_TOKENS = 4096


@dataclass(frozen=True)
class Source:
    """Where the same token followed the same phrase."""

    file: str | None  # None is the text itself
    line: int  # of that token, from 1
    offset: int  # in bytes of the text as it is read
    length: int  # of the phrase, in tokens, up to 32


@dataclass(frozen=True)
class Token:
    token: str  # the characters that it completes
    id: int
    offset: int  # in the text, in bytes
    loss: float  # nats
    lookup_share: float  # of the probability that it was given
    source: Source | None  # the heaviest match that proposed it


def inspect(
    model: LanguageModel, tokenizer: Tokenizer, text: str, context: Context | Paths | None = None
) -> list[Token]:
    """Read `text` as one stream, as `eval --stream` reads a file. `context` is paths, or a `Context`."""
    ids = _encode(tokenizer, text)
    check_context(model.config, len(ids) - 1, len(ids) - 1)
    if context is not None:
        check_lookup(model.config)
    files = context if context is None or isinstance(context, Context) else read_context(context, tokenizer)
    index, cache = None if files is None else PhraseIndex(files.tokens), model.make_cache()
    (breaks, offsets), stream, found = places_of(ids, tokenizer), TextStream(tokenizer), []

    def source(t: int, place: int, position: int, length: int) -> Source:
        if files is None or place < model.config.matches:
            return Source(None, int(breaks[t + position + 1]) + 1, int(offsets[t + position + 1]), length)
        # Undo the shift of `PhraseLookup.search`, and step on to the token after the match.
        return Source(*files.locate(len(files.tokens) + position + model.config.history + 2), length)

    piece = min(ATTENTION_PIECE, max(1, MAX_LOGITS // model.config.vocab_size))
    with evaluation_mode(model):
        for start in range(0, len(ids) - 1, piece):
            window = mx.array(ids[None, start : start + piece + 1])
            columns = _columns(model, window[:, :-1], window[:, 1:], cache, index)
            for t, (loss, share, *match) in enumerate(zip(*columns, strict=True), start):
                token, origin = int(ids[t + 1]), source(t, *match) if share else None
                found.append(Token(stream.add(token), token, int(offsets[t + 1]), loss, share, origin))
    return found


def _encode(tokenizer: Tokenizer, text: str) -> np.ndarray:
    ids = np.array(tokenizer.encode_prompt(text, False), np.int32)
    if not 2 <= len(ids) <= MAX_TOKENS:
        raise UserError(f"inspect takes a text of 1 to {MAX_TOKENS:,} tokens, from --prompt or --prompt-file")
    return ids


def _columns(
    model: LanguageModel, inputs: mx.array, targets: mx.array, cache: list[Any], index: PhraseIndex | None
) -> list[Any]:
    """Each target's loss and the lookup's share, then its heaviest match's place, position and length."""
    matches: Matches | None = model.search(inputs, cache, index)
    prediction = model.predict(inputs, cache, matches)
    losses = -pick(log_softmax(prediction.logits()), targets[..., None])
    if matches is None or prediction.log_weights is None:
        return [losses.flatten().tolist(), [0.0] * targets.size]
    right = mx.where(
        (matches.tokens == targets[..., None]) & (matches.lengths > 0), prediction.log_weights, -np.inf
    )
    share = mx.sigmoid(
        mx.logsumexp(right, axis=-1, keepdims=True) - pick(prediction.network, targets[..., None])
    )
    place = right.argmax(axis=-1, keepdims=True)
    columns = losses, share, place, pick(matches.positions, place), pick(matches.lengths, place)
    return [column.flatten().tolist() for column in columns]


def memory_of_heads(model: LanguageModel, tokenizer: Tokenizer, text: str) -> np.ndarray:
    """(layers, heads, lags): the mean share of what a head wrote that its gate γ has left, `LAGS` tokens on.

    A lag that is longer than the text gives NaN.
    """
    if model.config.attends:
        raise UserError(f"--plot draws the gates of a recurrent layer, and {model.config.arch} has none")
    ids, logits = _encode(tokenizer, text)[: model.config.max_positions or MEMORY_TOKENS], []

    def watch(mixer: Any) -> None:
        def mix(projected: mx.array, state: Any) -> mx.array:
            heads, gates = mixer.gate_bias.shape
            # A head's slice ends with its gates' logits, of which γ's is the second.
            logits.append(mx.unflatten(projected[0], -1, (heads, -1))[..., 1 - gates] + mixer.gate_bias[:, 1])
            return type(mixer).mix(mixer, projected, state)

        vars(mixer)["mix"] = mix

    try:
        for block in model.layers:
            watch(block.mixer)
        with evaluation_mode(model):
            model.hidden(mx.array(ids[None]))
    finally:
        for block in model.layers:
            vars(block.mixer).pop("mix", None)
    kept = np.cumsum(-np.logaddexp(0, -np.array(mx.stack(logits).astype(mx.float32), np.float64)), axis=1)
    blank = np.full_like(kept[:, 0], np.nan)
    shares = [
        np.exp(kept[:, lag:] - kept[:, :-lag]).mean(axis=1) if lag < len(ids) else blank for lag in LAGS
    ]
    return np.stack(shares, axis=-1)


def plot_memory(path: str | Path, shares: np.ndarray) -> None:
    """A line for each head, in its layer's colour."""
    series, styles = {}, {}
    for layer, heads in enumerate(shares):
        # NaNs part the heads, so that a layer is one series with one entry in the legend.
        xs, ys = np.tile([*LAGS, np.nan], len(heads)), np.pad(heads, [(0, 0), (0, 1)], constant_values=np.nan)
        series[f"layer {layer + 1}"], styles[f"layer {layer + 1}"] = (xs, 100 * ys.ravel()), {"marker": ""}
    labels: dict[str, Any] = {"xlabel": "tokens later", "ylabel": "share of a memory that is left (%)"}
    line_plot(
        path,
        series,
        title="How long each head remembers",
        logx=True,
        xticks=LAGS.tolist(),
        styles=styles,
        **labels,
    )
