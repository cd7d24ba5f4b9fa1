"""The phrase search: the public op, its kernel's launch, and the index of a long context."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import UserError
from . import dispatch, phrase_host, phrase_plain
from .launch import Kernel, constants
from .phrase_host import Buckets
from .selfcheck import FusedOp, Probe

# A rank holds a length and a distance in 31 bits, and a sort key three positions in 63.
MAX_LENGTH = 255
MAX_WINDOW = 1 << 20
MAX_TOKENS = 1 << 16  # in one search: a longer call becomes several
MAX_K = 32  # of the kernel, whose threads hold their best k in registers
# Comparisons in one launch. More could outlast a GPU's watchdog.
LAUNCH_WORK = 1 << 32
DECODE_THREADS = 256

KERNEL = Kernel(
    "phrase_match", ["sizes", "floors", "tokens", "history"], ["positions", "lengths", "following"]
)


class Matches(NamedTuple):
    """Each position's best matches, in order: (B, T, k) int32 each, and all 0 where there is none."""

    positions: mx.array  # counted from the asking position, so -1 is the one before it
    lengths: mx.array  # of the common suffix, rounded down to a bucket
    tokens: mx.array  # what followed the match


def phrase_match(
    tokens: mx.array,
    k: int,
    buckets: Sequence[int],
    history: mx.array | None = None,
    mask: mx.array | None = None,
    *,
    window: int = 65_536,
) -> tuple[Matches, mx.array | None]:
    """For each position, the k earlier ones with the longest common suffix, the newest first among equals.

    Args:
        tokens: (B, T) ids.
        buckets: rising lengths. A suffix counts as the largest that it reaches, so the last caps them.
        history: (B, H) int32, the tokens before these as ids plus one, with zeros before the text begins.
            A width of `window + buckets[-1] - 1` makes every split of a text give the same matches.
        mask: (B, T), False on padding, which matches nothing and takes no position.
        window: how far back a match may end.

    Returns the matches, and the history with the tokens shifted in, which is None if none was given.
    """
    buckets = _check(tokens, k, buckets, history, mask, window)
    tokens = tokens.astype(mx.int32)
    if not tokens.size:
        return Matches(*[mx.zeros((*tokens.shape, k), mx.int32)] * 3), history
    after = None if history is None else extend_history(history, tokens, mask)
    if mask is not None:
        tokens, places = _packed(tokens, mask)
    search, pieces = dispatch.choose(OP, k), []
    for start in range(0, tokens.shape[1], MAX_TOKENS):
        earlier = history
        if start:
            read = tokens[:, :start] + 1
            earlier = read if history is None else mx.concatenate([history, read], axis=1)
        if earlier is not None and earlier.shape[1] >= window + buckets[-1]:
            earlier = earlier[:, 1 - window - buckets[-1] :]
        piece = tokens[:, start : start + MAX_TOKENS] if tokens.shape[1] > MAX_TOKENS else tokens
        pieces.append(search(piece, earlier, k, buckets, window))
    found = [mx.concatenate(list(parts), axis=1) for parts in zip(*pieces, strict=True)]
    if mask is not None:
        places, mask = mx.stop_gradient(places)[..., None], mx.stop_gradient(mask)[..., None]
        found = [mx.take_along_axis(part, places, axis=1) * mask for part in found]
    return Matches(*found), after


def extend_history(history: mx.array, tokens: mx.array, mask: mx.array | None = None) -> mx.array:
    """The history that `phrase_match` returns, without the search."""
    width = history.shape[1]
    if mask is None:
        return mx.concatenate(
            [history[:, tokens.shape[1] :], tokens[:, -width:].astype(mx.int32) + 1], axis=1
        )
    joined = mx.concatenate([history, _packed(tokens.astype(mx.int32), mask)[0] + 1], axis=1)
    return mx.take_along_axis(joined, mask.sum(axis=1, keepdims=True) + mx.arange(width), axis=1)


def _packed(tokens: mx.array, mask: mx.array) -> tuple[mx.array, mx.array]:
    """Each row's tokens with its padding moved to the end, and where each went."""
    counts = mx.cumsum(mask.astype(mx.int32), axis=1)
    places = mx.where(mask, counts - 1, counts[:, -1:] + mx.arange(mask.shape[1]) - counts)
    return mx.put_along_axis(mx.zeros_like(tokens), places, tokens * mask, axis=1), places


def _check(
    tokens: mx.array,
    k: int,
    buckets: Sequence[int],
    history: mx.array | None,
    mask: mx.array | None,
    window: int,
) -> Buckets:
    if not isinstance(tokens, mx.array) or tokens.ndim != 2 or not mx.issubdtype(tokens.dtype, mx.integer):
        raise UserError("tokens must be an MLX array of integers, of shape (batch, time)")
    if not isinstance(k, int) or k < 1:
        raise UserError(f"k must be a whole number from 1 up; got {k!r}")
    if not isinstance(window, int) or not 1 <= window <= MAX_WINDOW:
        raise UserError(f"window must be a whole number from 1 to {MAX_WINDOW:,}; got {window!r}")
    if history is not None and (
        history.ndim != 2 or history.dtype != mx.int32 or len(history) != len(tokens)
    ):
        raise UserError(
            f"history must be an int32 MLX array of shape ({len(tokens)}, H); "
            f"got {history.dtype} of shape {history.shape}"
        )
    if mask is not None and (mask.shape != tokens.shape or mask.dtype != mx.bool_):
        raise UserError(f"mask must be bool of shape {tokens.shape}; got {mask.shape}")
    lengths = tuple(map(int, buckets))
    if (
        not lengths
        or list(lengths) != sorted(set(lengths))
        or not 1 <= lengths[0] <= lengths[-1] <= MAX_LENGTH
    ):
        raise UserError(f"buckets must be rising lengths from 1 to {MAX_LENGTH}; got {buckets!r}")
    return lengths


class PhraseIndex:
    """A long text that a lookup reads beside its history. Negative ids are gaps, which no match crosses.

    The tables are built on the host at the first search.
    """

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = np.asarray(tokens)
        if self.tokens.ndim != 1 or self.tokens.dtype.kind not in "iu" or not len(self.tokens):
            raise UserError("a PhraseIndex takes one or more integer ids, of shape (time,)")
        self.tokens = self.tokens.astype(np.int32, copy=False)
        self._indexes: dict[tuple[int, Buckets], phrase_host.Index] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def prepare(self, k: int, buckets: Buckets) -> phrase_host.Index:
        if (k, buckets) not in self._indexes:
            text = np.zeros(buckets[-1] + len(self) + 1, np.int32)
            np.maximum(self.tokens, -1, out=text[buckets[-1] : -1])
            text[buckets[-1] : -1] += 1
            self._indexes[k, buckets] = phrase_host.Index(text, k, buckets)
        return self._indexes[k, buckets]

    def search(
        self,
        tokens: mx.array,
        k: int,
        buckets: Buckets,
        history: mx.array | None = None,
        mask: mx.array | None = None,
    ) -> Matches:
        """`phrase_match` within this text. Positions count from its end, so they index `self.tokens`."""
        index, longest, ids = self.prepare(k, buckets), buckets[-1], np.asarray(tokens)
        valid = np.ones(ids.shape, bool) if mask is None else np.asarray(mask)
        found = np.zeros((3, *ids.shape, k), np.int32)
        for row in np.flatnonzero(valid.any(axis=1)):
            earlier = np.zeros(0, np.int32) if history is None else np.asarray(history)[row, -longest:]
            text = np.concatenate(
                [np.zeros(longest, np.int32), earlier, ids[row, valid[row]] + 1], dtype=np.int32
            )
            phrases = np.lib.stride_tricks.sliding_window_view(text, longest)[-valid[row].sum() :]
            positions, lengths = index.search(phrases)
            parts = np.stack([positions - len(self), lengths, index.text[positions + longest + 1] - 1])
            found[:, row, valid[row]] = parts * (lengths > 0)
        return Matches(*map(mx.array, found))


@functools.cache
def _floors(buckets: Buckets) -> tuple[int, ...]:
    lengths, below = range(buckets[-1] + 1), phrase_host.floors(buckets).tolist()
    return *below, *(min((bucket for bucket in buckets if bucket > n), default=n + 1) for n in lengths)


def _fused(
    tokens: mx.array, history: mx.array | None, k: int, buckets: Buckets, window: int
) -> list[mx.array]:
    (batch, time), past = tokens.shape, 0 if history is None else history.shape[1]
    threads = DECODE_THREADS if time == 1 else 32
    span, parts = max(1, LAUNCH_WORK // (batch * min(window, past + time))), []
    for offset in range(0, time, span):
        count = min(span, time - offset)
        sizes = constants(time, past, window, buckets[-1], offset, count)
        launch = KERNEL(
            inputs=[
                sizes,
                constants(*_floors(buckets)),
                tokens,
                history if history is not None and past else constants(),
            ],
            template=[("K", k), ("THREADS", threads)],
            grid=(batch * count * threads, 1, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[(batch, count, k)] * 3,
            output_dtypes=[mx.int32] * 3,
        )
        parts.append(launch)
    return [mx.stop_gradient(mx.concatenate(list(pieces), axis=1)) for pieces in zip(*parts, strict=True)]


def _probe(k: int, batch: int, time: int, past: int, odds: Sequence[float] = (0.8, 0.95)) -> Probe:
    """Text of a few common tokens, so that matches are long and tie. Part of the first history is empty."""
    random = np.random.default_rng(0)
    text = np.searchsorted(odds, random.random((batch, past + time))).astype(np.int32)
    history = text[:, :past] + 1
    history[0, : past // 2] = 0

    def call(search: Callable[..., Any], tokens: mx.array, history: mx.array) -> Any:
        return search(tokens, history if past else None, k, (1, 2, 3, 4, 6, 8, 12, 16), max(past - 15, 40))

    arrays = [mx.array(text[:, past:]), mx.array(history)]
    return Probe(f"{batch} × {time} tokens after {past:,}", call, arrays, backward=False)


def _probes(k: int) -> Iterator[Probe]:
    yield from (_probe(k, 2, 9, 3000), _probe(k, 1, 50, 0), _probe(k, 2, 1, 3000))


OP = FusedOp(
    "phrase_match",
    kernels=[KERNEL],
    fused=_fused,
    plain=phrase_plain.search,
    probes=_probes,
    supports=lambda k: k <= MAX_K,
    typical=(24,),
    workload=lambda: _probe(24, 8, 512, 16_384, np.linspace(0.05, 0.95, 19).tolist()),
)
