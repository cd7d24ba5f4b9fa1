"""Causal top-k retrieval: the public op, its checks and its choice of path."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from ..errors import UserError
from . import dispatch, retrieve_kernel, retrieve_plain
from .retrieve_plain import Memory
from .selfcheck import FusedOp, Probe, normal

_FLOATS = (mx.float32, mx.bfloat16, mx.float16)


def empty_memory(batch: int, keys: int, k: int) -> Memory:
    """The memory of `batch` sequences that have not begun, for a table of `keys` rows."""
    return mx.zeros((batch, keys, k), mx.int32), mx.zeros((batch, keys, k), mx.int32)


def topk_retrieve(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    k: int,
    *,
    key_ids: mx.array | None = None,
    value_ids: mx.array | None = None,
    memory: Memory | None = None,
    mask: mx.array | None = None,
) -> tuple[mx.array, Memory | None]:
    """For each query, the softmax-weighted sum of the values of its k best entries so far.

    Step t writes entry t and then reads entries 0..t. A score is the dot product of query and key, and the
    most recent entry wins a tie. The result is differentiable in queries, keys and values.

    Args:
        queries: (B, T, D).
        keys, values: (B, T, D) and (B, T, Dv), one for each entry. With ids, tables (K, D) and (V, Dv).
        key_ids, value_ids: (B, T) rows of the tables. Key id -1 writes no entry. Cost is then T × min(K, T).
        memory: earlier entries, from `empty_memory` or the previous call; it needs ids. It holds the
            positions and value ids of each key's last k entries, (B, K, k) each.
        mask: (B, T), False on padding, which writes nothing and retrieves zeros.

    Returns:
        The result (B, T, Dv) in the type of `values`, zero where there is no entry yet, and the new memory,
        which is None if none was given.
    """
    _check(queries, keys, values, k, key_ids, value_ids, memory, mask)
    if not queries.size:
        return mx.zeros((*queries.shape[:2], values.shape[-1]), values.dtype), memory
    if key_ids is None or value_ids is None:
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    else:
        key_ids, value_ids = (mx.stop_gradient(ids.astype(mx.int32)) for ids in (key_ids, value_ids))
    if mask is not None:
        mask = mask.astype(mx.bool_)
    variant = (queries.dtype, keys.dtype, values.dtype, keys.shape[-1], values.shape[-1], k)
    return dispatch.choose(OP, *variant)(queries, keys, values, k, key_ids, value_ids, memory, mask)


def _check(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    k: int,
    key_ids: mx.array | None,
    value_ids: mx.array | None,
    memory: Memory | None,
    mask: mx.array | None,
) -> None:
    def expect(name: str, array: mx.array, *shape: int | str) -> None:
        """A name in `shape` stands for any size but zero."""
        pairs = zip(array.shape, shape, strict=True)
        if array.ndim != len(shape) or not all(n > 0 if isinstance(m, str) else n == m for n, m in pairs):
            raise UserError(f"{name} must have shape ({', '.join(map(str, shape))}); got {array.shape}")

    if not isinstance(k, int) or k < 1:
        raise UserError(f"k must be a whole number from 1 up; got {k!r}")
    if queries.ndim != 3 or not queries.shape[2]:
        raise UserError(f"queries must have shape (B, T, D); got {queries.shape}")
    for name, array in (("queries", queries), ("keys", keys), ("values", values)):
        if array.dtype not in _FLOATS:
            raise UserError(f"{name} must be float32, bfloat16 or float16; got {array.dtype}")
    batch, length, width = queries.shape
    if mask is not None:
        expect("mask", mask, batch, length)
    if key_ids is None and value_ids is None:
        if memory is not None:
            raise UserError("a memory holds ids, so it needs key_ids and value_ids")
        expect("without ids, keys", keys, batch, length, width)
        expect("without ids, values", values, batch, length, "Dv")
        return
    expect("with ids, keys", keys, "K", width)
    expect("with ids, values", values, "V", "Dv")
    for name, ids in (("key_ids", key_ids), ("value_ids", value_ids)):
        if ids is None:
            raise UserError(f"key_ids and value_ids go together, and {name} is missing")
        if not mx.issubdtype(ids.dtype, mx.integer):
            raise UserError(f"{name} must be integers; got {ids.dtype}")
        expect(name, ids, batch, length)
    if memory is not None:
        if len(memory) != 2 or any(part.dtype != mx.int32 for part in memory):
            raise UserError("memory must be two int32 arrays, as empty_memory makes them")
        for part in memory:
            expect("each half of memory", part, batch, len(keys), k)


def _plain(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    k: int,
    key_ids: mx.array | None,
    value_ids: mx.array | None,
    memory: Memory | None,
    mask: mx.array | None,
) -> tuple[mx.array, Memory | None]:
    if key_ids is None or value_ids is None:
        key_ids = value_ids = mx.arange(len(keys)).reshape(queries.shape[:2])
    if mask is not None:
        key_ids, queries = mx.where(mask, key_ids, -1), mx.where(mask[:, :, None], queries, 0)
    out, memory = retrieve_plain.topk_retrieve(queries, keys, values, k, key_ids, value_ids, memory)
    return out if mask is None else mx.where(mask[:, :, None], out, 0), memory


def sample_call(
    variant: tuple[Any, ...],
    batch: int,
    length: int,
    key_count: int | None,
    *,
    resumed: bool = False,
    masked: bool = False,
) -> Probe:
    """A call on seeded data, with ids unless `key_count` is None, for checks and timings.

    Queries and keys are multiples of 1/8, so every path computes the same scores and breaks the same ties.
    """
    *dtypes, width, value_width, k = variant
    table = key_count or batch * length
    shapes = ((batch, length, width), (table, width), (table, value_width))
    floats = [
        (mx.round(normal(shape, seed) * 4) / 8).astype(dtype)
        for seed, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]

    def draw(seed: int, shape: tuple[int, ...]) -> mx.array:
        # Cubing makes a few ids common and most of them rare, as in text.
        return (mx.random.uniform(shape=shape, key=mx.random.key(seed)) ** 3 * table).astype(mx.int32)

    ids = [draw(3, (batch, length)), draw(4, (batch, length))] if key_count else [None, None]
    mask = (mx.arange(batch * length) % 7 != 5).reshape(batch, length) if masked else None
    memory = None
    if resumed:
        slots = mx.arange(table * k, 0, -1).reshape(k, table).T
        positions = mx.maximum(slots - table * k // 3, 0)
        memory = mx.repeat(positions[None], batch, axis=0), draw(5, (batch, table, k)) * (positions > 0)

    def call(implementation: Callable[..., Any], *arrays: mx.array) -> Any:
        return implementation(*arrays, k, *ids, memory, mask)

    form = f"{key_count} ids" if key_count else "a key an entry"
    return Probe(f"{batch} × {length} steps, {form}" + ", from a memory" * resumed, call, floats)


def _probes(*variant: Any) -> Iterator[Probe]:
    yield sample_call(variant, 1, retrieve_kernel.CHUNK_UNIT + 21, 11, resumed=True, masked=True)
    yield sample_call(variant, 2, 37, None)
    yield sample_call(variant, 2, 1, 300, resumed=True)._replace(backward=False)


_TYPICAL = (mx.float32, mx.float32, mx.float32, 64, 128, 8)

OP = FusedOp(
    "topk_retrieve",
    kernels=retrieve_kernel.KERNELS,
    fused=retrieve_kernel.topk_retrieve,
    plain=_plain,
    probes=_probes,
    supports=lambda *variant: variant[3] <= retrieve_kernel.MAX_WIDTH and variant[5] <= retrieve_kernel.MAX_K,
    typical=_TYPICAL,
    workload=lambda: sample_call(_TYPICAL, 8, 512, 259),
)
