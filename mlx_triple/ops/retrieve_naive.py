"""Top-k retrieval as its definition reads: an append-only memory, one step at a time, in float64."""

import numpy as np
from numpy import ndarray


def retrieve(
    queries: ndarray,
    keys: ndarray,
    values: ndarray,
    k: int,
    key_ids: ndarray,
    value_ids: ndarray,
    mask: ndarray,
    d_out: ndarray,
) -> tuple[ndarray, ...]:
    """The result, and the gradients of sum(result * d_out) for queries, keys and values (tables).

    Steps whose `d_out` is zero are left out, so that a very long sequence can be checked at a few steps.
    """
    out = np.zeros((*key_ids.shape, values.shape[1]))
    d_queries, d_keys, d_values = (np.zeros(x.shape) for x in (queries, keys, values))
    for b, t in zip(*np.nonzero(mask & d_out.any(axis=2)), strict=True):
        entries = np.flatnonzero(mask[b, : t + 1] & (key_ids[b, : t + 1] >= 0))
        if not len(entries):
            continue
        scores = (keys * queries[b, t]).sum(axis=1)[key_ids[b, entries]]
        best = np.lexsort((entries, scores))[-k:]
        key_rows, value_rows = key_ids[b, entries[best]], value_ids[b, entries[best]]
        weights = np.exp(scores[best] - scores[best].max())
        weights /= weights.sum()
        out[b, t] = weights @ values[value_rows]

        d_scores = weights * ((values[value_rows] - out[b, t]) @ d_out[b, t])
        d_queries[b, t] = d_scores @ keys[key_rows]
        np.add.at(d_keys, key_rows, np.outer(d_scores, queries[b, t]))
        np.add.at(d_values, value_rows, np.outer(weights, d_out[b, t]))
    return out, d_queries, d_keys, d_values


def final_memory(
    key_count: int, k: int, key_ids: ndarray, value_ids: ndarray, mask: ndarray
) -> tuple[ndarray, ndarray]:
    """Each key's last k entries, newest first: their ranks in time from 1 (0: none), and their value ids."""
    ranks, ids = np.zeros((2, len(key_ids), key_count, k), int)
    for b in range(len(key_ids)):
        for key in range(key_count):
            steps = np.flatnonzero(mask[b] & (key_ids[b] == key))[::-1][:k]
            ranks[b, key, : len(steps)] = steps + 1
            ids[b, key, : len(steps)] = value_ids[b, steps]
    return in_rank_order(ranks), ids


def in_rank_order(positions: ndarray) -> ndarray:
    """Positions only order a sequence's entries, so they are compared as 1, 2, 3..."""
    return np.array([np.searchsorted(np.union1d(row, [0]), row) for row in positions])
