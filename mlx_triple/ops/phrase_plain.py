"""The phrase search without a kernel: on the host where the tokens are known, and else in MLX operations."""

from itertools import accumulate, pairwise

import mlx.core as mx
import numpy as np

from . import phrase_host
from .phrase_host import Buckets


def search(
    tokens: mx.array, history: mx.array | None, k: int, buckets: Buckets, window: int
) -> list[mx.array]:
    """Positions, lengths and following tokens, as `mlx_triple.ops.phrase_match` gives them."""
    try:
        known = np.asarray(tokens), None if history is None else np.asarray(history)
    except ValueError:
        # Inside `mx.compile`, arrays have no values yet.
        return [mx.stop_gradient(part) for part in traced(tokens, history, k, buckets, window)]
    # A decoding step reads these on the host again, and any operation on them would cost it an evaluation.
    return [mx.array(part) for part in on_host(*known, k, buckets, window)]


def on_host(
    tokens: np.ndarray, history: np.ndarray | None, k: int, buckets: Buckets, window: int
) -> np.ndarray:
    (batch, time), longest = tokens.shape, buckets[-1]
    gaps = np.zeros(longest, np.int32)
    earlier = (
        [gaps[:0]] * batch
        if history is None
        else [row[len(row) - np.count_nonzero(row) :] for row in history]
    )
    text = np.concatenate([part for pair in zip(earlier, tokens + 1, strict=True) for part in (gaps, *pair)])
    edges = accumulate((longest + len(row) + time for row in earlier), initial=0)
    spans = np.array([(start, after - longest) for start, after in pairwise(edges)])
    queries = (spans[:, 1:] + np.arange(-time, 0)).ravel()
    if time == 1:
        positions, lengths = phrase_host.search_last(text, spans, k, buckets, window)
    else:
        positions, lengths = phrase_host.search(text, spans, queries, k, buckets, window)
    found = np.array(
        [positions - queries[:, None], lengths, text.take(positions + longest + 1, mode="clip") - 1]
    )
    return (found * (lengths > 0)).astype(np.int32).reshape(3, batch, time, k)


def traced(
    tokens: mx.array, history: mx.array | None, k: int, buckets: Buckets, window: int
) -> list[mx.array]:
    """One sort for each length, by the groups of two shorter phrases that cover it. Time is linear."""
    text = tokens + 1 if history is None else mx.concatenate([history, tokens + 1], axis=1)
    # The zeros before a text make each phrase that reaches them unique.
    text = mx.pad(text, [(0, 0), (1, 0)])
    size, time = text.shape[1], tokens.shape[1]
    rows, steps = mx.arange(len(text))[:, None], mx.arange(size)
    queries = steps[size - time :, None]

    def at(values: mx.array, places: mx.array) -> mx.array:
        return values[rows[:, :, None], places]

    keys, length, levels = text.astype(mx.int64), 1, []
    while True:
        order = mx.argsort(keys * size + steps, axis=1).astype(mx.int32)
        ordered = keys[rows, order]
        place = mx.put_along_axis(mx.zeros_like(order), order, steps[None], axis=1)
        groups = mx.cummax((ordered != ordered[:, mx.maximum(steps - 1, 0)]) * steps, axis=1)[rows, place]
        if length in buckets:
            before = place[:, size - time :, None] - mx.arange(1, k + 1)
            levels.append((length, groups, at(order, mx.maximum(before, 0)), before >= at(groups, queries)))
        if length == buckets[-1]:
            break
        added = min(length, min(bucket for bucket in buckets if bucket > length) - length)
        keys = groups.astype(mx.int64) * size + groups[:, mx.maximum(steps - added, 0)]
        length += added

    ranks = []
    for (length, _, newest, same), longer in zip(levels, [*levels[1:], None], strict=True):
        if longer:
            same = same & (at(longer[1], newest) != at(longer[1], queries))
        ranks.append((same & (queries - newest <= window)) * (length * size + newest))
    best = mx.sort(mx.concatenate(ranks, axis=2), axis=2)[:, :, : -k - 1 : -1]
    positions, found = best % size, best > 0
    return [(positions - queries) * found, best // size, (at(text, positions + 1) - 1) * found]
