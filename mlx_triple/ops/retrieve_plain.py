"""Top-k retrieval in ordinary MLX operations.

Entries that share a key id form a group with one score. The best k entries lie in the best k groups,
ranked by score and then by latest position, and within a group only the last k entries can win. So a
query scores each group once and chooses among k × k candidates.
"""

from typing import NamedTuple, cast

import mlx.core as mx

Memory = tuple[mx.array, mx.array]

# Queries are scored in blocks of about this many (query, group) pairs, which bounds the memory used.
BLOCK_PAIRS = 2**18
MIN_BLOCK = 32
LOWEST_RANK = -(2**63)


class Selection(NamedTuple):
    """The winning entries of each query, (B, T, k) each. Ids are in range even where nothing was found."""

    key_ids: mx.array
    value_ids: mx.array
    found: mx.array


def topk_retrieve(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    k: int,
    key_ids: mx.array,
    value_ids: mx.array,
    memory: Memory | None,
) -> tuple[mx.array, Memory | None]:
    """See `mlx_triple.ops.topk_retrieve`. Keys and values are tables, and padding has key id -1."""
    chosen, memory = select(queries, keys, k, key_ids, value_ids, memory)
    keys, values = gather_rows(keys, chosen.key_ids), gather_rows(values, chosen.value_ids)
    return attend(queries, keys, values, chosen.found), memory


def gather_rows(table: mx.array, ids: mx.array) -> mx.array:
    """`table[ids]`. Its gradient is added up in float32: in bfloat16 a common row's sum stops growing."""
    return cast(mx.array, _gather(table, ids))


@mx.custom_function
def _gather(table: mx.array, ids: mx.array) -> mx.array:
    return table[ids]


@_gather.vjp
def _(primals: tuple[mx.array, mx.array], cotangent: mx.array, output: mx.array) -> tuple[mx.array, mx.array]:
    table, ids = primals
    return mx.zeros(table.shape).at[ids].add(cotangent).astype(table.dtype), mx.zeros_like(ids)


def attend(queries: mx.array, keys: mx.array, values: mx.array, found: mx.array) -> mx.array:
    """The softmax-weighted sum of each query's own k values, for keys and values (B, T, k, width)."""
    scores = queries[:, :, None].astype(mx.float32) @ keys.astype(mx.float32).swapaxes(2, 3)
    found = found[:, :, None]
    weights = mx.softmax(mx.where(found, scores, mx.finfo(mx.float32).min), axis=-1) * found
    return (weights @ values.astype(mx.float32)).squeeze(2).astype(values.dtype)


def select(
    queries: mx.array, keys: mx.array, k: int, key_ids: mx.array, value_ids: mx.array, memory: Memory | None
) -> tuple[Selection, Memory | None]:
    """Choose each query's k entries, and write the new entries into `memory`."""
    queries, keys = (mx.stop_gradient(x).astype(mx.float32) for x in (queries, keys))
    batch, time = key_ids.shape
    if memory and time == 1:
        return _select_step(queries, keys, k, key_ids, value_ids, memory)
    rows, steps = mx.arange(batch)[:, None], mx.arange(time)
    base = memory[0][:, :, 0].max(axis=1, keepdims=True) if memory else mx.zeros((batch, 1), mx.int32)

    # Sorting puts each group's entries side by side, oldest first.
    order = mx.argsort(key_ids.astype(mx.int64) * time + steps, axis=1).astype(mx.int32)
    place = mx.argsort(order, axis=1).astype(mx.int32)
    sorted_ids = key_ids[rows, order]
    opens = sorted_ids != sorted_ids[:, mx.maximum(steps - 1, 0)]
    start = mx.cummax(opens * steps, axis=1)[rows, place]

    # The last k entries of an entry's group, as they stand once it is written: (B, T, k).
    earlier = place[:, :, None] - mx.arange(k)
    entries = order[rows[:, :, None], mx.maximum(earlier, 0)]
    older = start[:, :, None] - 1 - earlier
    recent = [(base[:, :, None] + 1 + entries) * (older < 0), value_ids[rows[:, :, None], entries]]
    if memory:
        cell = (rows[:, :, None], mx.maximum(key_ids, 0)[:, :, None], mx.maximum(older, 0))
        recent = [
            mx.concatenate([table, mx.where(older < 0, new, table[cell])], axis=1)
            for table, new in zip(memory, recent, strict=True)
        ]

    def recent_of(groups: mx.array, latest: mx.array) -> list[mx.array]:
        """The rows of `recent` for groups (B, n) whose latest positions are known."""
        index = mx.where(latest > base, recent[0].shape[1] - time + latest - base - 1, groups)
        return [table[rows, index] for table in recent]

    # A short sequence holds fewer groups than there are keys; a group is then named by its start.
    by_start = not memory and time < len(keys)
    groups = mx.where(key_ids < 0, -1, start) if by_start else key_ids
    group_keys = keys[mx.maximum(sorted_ids, 0)] if by_start else keys
    latest = memory[0][:, :, 0] if memory else mx.zeros((batch, group_keys.shape[-2]), mx.int32)
    best, ranks, latest = _best_groups(queries, group_keys, groups, base + 1 + steps, latest, k)

    best_latest = (ranks & 0xFFFFFFFF).astype(mx.int32)
    positions, candidates = recent_of(best.flatten(1), best_latest.flatten(1))
    positions = positions.reshape(batch, time, -1, k) * (best_latest > 0)[..., None]
    ranks = _ranks((ranks >> 32)[..., None], positions).flatten(2)
    winners = _top(ranks, k)
    chosen = mx.take_along_axis(best, winners // k, axis=2)
    found = mx.take_along_axis(ranks, winners, axis=2) != LOWEST_RANK
    selection = Selection(
        mx.stop_gradient((sorted_ids[rows[:, :, None], chosen] if by_start else chosen) * found),
        mx.stop_gradient(mx.take_along_axis(candidates.reshape(batch, time, -1), winners, axis=2) * found),
        mx.stop_gradient(found),
    )
    if memory:
        new_positions, new_ids = recent_of(mx.arange(len(keys))[None], latest)
        memory = new_positions, new_ids
    return selection, memory


def _select_step(
    queries: mx.array, keys: mx.array, k: int, key_ids: mx.array, value_ids: mx.array, memory: Memory
) -> tuple[Selection, Memory]:
    """`select` for a decoded token, whose cost is the number of operations: write the entry, then rank."""
    rows, row = mx.arange(len(key_ids))[:, None], mx.maximum(key_ids, 0)
    written, position = (key_ids >= 0)[..., None], memory[0].max(axis=(1, 2), keepdims=True) + 1

    def push(table: mx.array, newest: mx.array) -> mx.array:
        old, table = table[rows, row], mx.array(table)
        table[rows, row] = mx.where(written, mx.concatenate([newest, old[..., :-1]], axis=2), old)
        return table

    positions, ids = push(memory[0], position), push(memory[1], value_ids[..., None])
    scores = _ordered(queries @ keys.T).squeeze(1)
    best = _top(_ranks(scores, positions[..., 0]), k)
    ranks = _ranks(scores[rows, best][..., None], positions[rows, best]).flatten(1)
    winners = _top(ranks, k)
    chosen = best[rows, winners // k]
    selection = (chosen, ids[rows, chosen, winners % k], ranks[rows, winners] != LOWEST_RANK)
    return Selection(*(mx.stop_gradient(part[:, None]) for part in selection)), (positions, ids)


def _best_groups(
    queries: mx.array, keys: mx.array, groups: mx.array, positions: mx.array, latest: mx.array, k: int
) -> tuple[mx.array, mx.array, mx.array]:
    """Each query's best k groups and their ranks, (B, T, k), and each group's latest position at the end."""
    block = max(MIN_BLOCK, BLOCK_PAIRS // latest.size)
    best: list[mx.array] = []
    best_ranks: list[mx.array] = []
    for at in range(0, queries.shape[1], block):
        span = slice(at, at + block)
        block_queries, block_groups = queries[:, span], groups[:, span]
        if best:
            # Otherwise MLX starts many blocks at once, and holds all their scores.
            block_queries, block_groups = mx.depends([block_queries, block_groups], [best_ranks[-1]])
        written = (block_groups[:, :, None] == mx.arange(latest.shape[1])) * positions[:, span, None]
        seen = mx.maximum(mx.cummax(written, axis=1), latest[:, None])
        latest = seen[:, -1]
        ranks = _ranks(_ordered(block_queries @ keys.swapaxes(-1, -2)), seen)
        best.append(_top(ranks, k))
        best_ranks.append(mx.take_along_axis(ranks, best[-1], axis=2))
    return mx.concatenate(best, axis=1), mx.concatenate(best_ranks, axis=1), latest


def _ordered(scores: mx.array) -> mx.array:
    """Integers that sort as the float32 scores do, with both zeros equal."""
    bits = scores.view(mx.int32)
    sign = bits >> 31
    return ((bits & 0x7FFFFFFF) ^ sign) - sign


def _ranks(scores: mx.array, positions: mx.array) -> mx.array:
    """One integer that orders by score and then by position. Position 0, no entry, comes last."""
    return mx.where(positions > 0, (scores.astype(mx.int64) << 32) | positions, LOWEST_RANK)


def _top(ranks: mx.array, k: int) -> mx.array:
    first = max(ranks.shape[-1] - k, 0)
    return mx.argpartition(ranks, first, axis=-1)[..., first:].astype(mx.int32)
