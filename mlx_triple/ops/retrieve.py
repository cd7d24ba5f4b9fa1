"""Causal top-k retrieval."""

import mlx.core as mx

from . import retrieve_plain
from .retrieve_plain import Memory


def empty_memory(batch: int, keys: int, k: int) -> Memory:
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
    if key_ids is None or value_ids is None:
        key_ids = value_ids = mx.arange(keys.shape[0] * keys.shape[1]).reshape(keys.shape[:2])
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    if mask is not None:
        key_ids = mx.where(mask, key_ids, -1)
    out, memory = retrieve_plain.topk_retrieve(queries, keys, values, k, key_ids, value_ids, memory)
    return out if mask is None else mx.where(mask[:, :, None], out, 0), memory
