"""Launch the passes of metal_kernels/topk_retrieve.metal.

A forward call is one launch, or two when key ids are worth tabulating, and a decode step is one. The
backward pass is five launches and one sort of the saved choices.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from .launch import Kernel, constants
from .retrieve_plain import Memory

# A thread holds a query and its running top k in registers.
MAX_WIDTH = 128
MAX_K = 16
# Multiply-adds of one launch. More could outlast a GPU's watchdog.
LAUNCH_WORK = 2**36

# The kernel text fixes these.
LANES = 32
GROUP = 128
QUERIES = 32
CHUNK_UNIT = 128
DECODE_GROUP = 256
COPY_SPAN = 8 * DECODE_GROUP
SUM_BLOCK = 64
SUM_CHANNELS = 128

_FILE = "topk_retrieve"
_ENTRIES = ["key_ids", "value_ids", "mask"]
_TABLE = ["table_positions", "table_values"]
_NEW_MEMORY = ["new_positions", "new_values"]
_LOOKUP = ["sizes", "queries", "keys", "values", *_ENTRIES, *_TABLE]
_FOUND = ["out", "weights", "rows"]
_CHOICES = ["sizes", "rows", "sorted", "factors", "sources"]

TABLES = Kernel(
    _FILE,
    ["sizes", *_ENTRIES, "old_positions", "old_values", "last_position"],
    [*_TABLE, *_NEW_MEMORY],
    part="TABLES",
)
SELECT = Kernel(_FILE, _LOOKUP, _FOUND, part="SELECT")
DECODE = Kernel(_FILE, _LOOKUP, [*_FOUND, *_NEW_MEMORY], part="DECODE")
QUERY_GRADS = Kernel(
    _FILE,
    ["sizes", "keys", "values", "weights", "rows", "d_out"],
    ["d_queries", "d_scores"],
    part="QUERY_GRADS",
)
BLOCK_SUMS = Kernel(_FILE, _CHOICES, ["sums"], part="BLOCK_SUMS")
ROW_SUMS = Kernel(_FILE, [*_CHOICES, "partials"], ["sums"], part="ROW_SUMS")
KERNELS = (TABLES, SELECT, DECODE, QUERY_GRADS, BLOCK_SUMS, ROW_SUMS)


class _Call(NamedTuple):
    """Which optional arguments were given. The kernels get a stand-in for the others, and never read it."""

    k: int
    by_id: bool
    masked: bool
    resumed: bool


def topk_retrieve(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    k: int,
    key_ids: mx.array | None,
    value_ids: mx.array | None,
    memory: Memory | None,
    mask: mx.array | None,
) -> tuple[mx.array, Memory | None]:
    """See `mlx_triple.ops.topk_retrieve`. Keys and values are tables; without ids, a row an entry."""
    call = _Call(k, key_ids is not None, mask is not None, memory is not None)
    given = (key_ids, value_ids, mask, *(memory or (None, None)))
    types = (mx.int32, mx.int32, mx.bool_, mx.int32, mx.int32)
    indices = [constants(dtype=dtype) if x is None else x for x, dtype in zip(given, types, strict=True)]
    out, _, _, *written = _differentiable(call)(queries, keys, values, *indices)
    return out, (mx.stop_gradient(written[0]), mx.stop_gradient(written[1])) if memory else None


@functools.cache
def _differentiable(call: _Call) -> Any:
    @mx.custom_function
    def retrieve(*arrays: mx.array) -> tuple[mx.array, ...]:
        return tuple(_forward(call, *arrays))

    @retrieve.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        gradients = _backward(primals[0], primals[1], primals[2], outputs[1], outputs[2], cotangents[0])
        return *gradients, *map(mx.zeros_like, primals[3:])

    return retrieve


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _launch(
    kernel: Kernel,
    sizes: Sequence[int],
    inputs: Sequence[mx.array],
    outputs: Sequence[tuple[Sequence[int], mx.Dtype]],
    threads: int,
    group: int = GROUP,
    **template: Any,
) -> list[mx.array]:
    return kernel(
        inputs=[constants(*sizes), *inputs],
        template=list(template.items()),
        grid=(_blocks(threads, group) * group, 1, 1),
        threadgroup=(group, 1, 1),
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
    )


def _forward(call: _Call, *arrays: mx.array) -> list[mx.array]:
    """The result, the choices' weights (B, T, k) and rows (2, B, T, k), then the new memory if one came."""
    queries, keys, values = arrays[:3]
    entries, table = arrays[3:6], list(arrays[6:])
    batch, length, width = queries.shape
    key_count, (value_count, value_width) = len(keys), values.shape
    template: dict[str, Any] = {"T": values.dtype, "TOPK": call.k, "WIDTH": width, "VALUE_WIDTH": value_width}

    # A query scores a table of every key and then its own chunk. A chunk that grows with the table keeps
    # the tables to a few hundred bytes a step, and a short sequence is cheaper with no table at all.
    chunk = _blocks(key_count, 4 * CHUNK_UNIT) * CHUNK_UNIT
    tabled = call.resumed or (call.by_id and length > key_count + chunk)
    listed, chunk = (key_count, chunk) if tabled else (0, length)
    sizes = [batch, length, key_count, chunk, call.masked, call.by_id, value_count, listed]

    def found(count: int) -> list[tuple[Sequence[int], mx.Dtype]]:
        choices = (batch, count, call.k)
        return [((batch, count, value_width), values.dtype), (choices, mx.float32), ((2, *choices), mx.int32)]

    if call.resumed and length == 1:
        groups = batch * (1 + _blocks(key_count * call.k, COPY_SPAN))
        outputs = found(1) + [(table[0].shape, mx.int32)] * 2
        return _launch(
            DECODE, [*sizes, 0, 1], arrays, outputs, groups * DECODE_GROUP, DECODE_GROUP, **template
        )

    written: list[mx.array] = []
    if tabled:
        *table, positions, value_ids = _tables(call, entries, table, key_count, chunk)
        written = [positions, value_ids] if call.resumed else []
    inputs = [queries, keys, values, *entries, *table]
    span = max(1, LAUNCH_WORK // (batch * (listed + chunk) * width * QUERIES)) * QUERIES
    parts = []
    for offset in range(0, length, span):
        count = min(span, length - offset)
        threads = batch * _blocks(count, QUERIES) * GROUP
        parts.append(_launch(SELECT, [*sizes, offset, count], inputs, found(count), threads, **template))
    return [mx.concatenate(list(pieces), axis=-2) for pieces in zip(*parts, strict=True)] + written


def _tables(
    call: _Call, entries: Sequence[mx.array], memory: Sequence[mx.array], key_count: int, chunk: int
) -> list[mx.array]:
    """Positions and value ids of each key's last k entries: before every chunk, then at the end."""
    batch, length = entries[0].shape
    last_position = memory[0].max(axis=(1, 2)) if call.resumed else memory[0]
    shapes = [(batch, _blocks(length, chunk), key_count, call.k)] * 2 + [(batch, key_count, call.k)] * 2
    sizes = [batch, length, key_count, chunk, call.masked, call.resumed]
    outputs = [(shape, mx.int32) for shape in shapes]
    threads = batch * key_count * LANES
    return _launch(TABLES, sizes, [*entries, *memory, last_position], outputs, threads, TOPK=call.k)


def _backward(
    queries: mx.array, keys: mx.array, values: mx.array, weights: mx.array, rows: mx.array, d_out: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    batch, length, k = weights.shape
    d_queries, d_scores = _launch(
        QUERY_GRADS,
        [batch * length],
        [keys, values, weights, rows, d_out],
        [(queries.shape, queries.dtype), (weights.shape, mx.float32)],
        batch * length * LANES,
        T=queries.dtype,
        TOPK=k,
        WIDTH=keys.shape[1],
        VALUE_WIDTH=values.shape[1],
    )
    by_row = mx.argsort(rows.reshape(2, -1), axis=1)

    def table_gradient(side: int, table: mx.array, factors: mx.array, sources: mx.array) -> mx.array:
        choices, width = weights.size, table.shape[1]
        first_step = 1 << (choices.bit_length() - 1)
        inputs = [rows, by_row, factors, sources]
        passes = ((BLOCK_SUMS, _blocks(choices, SUM_BLOCK), mx.float32), (ROW_SUMS, len(table), table.dtype))
        for kernel, owners, dtype in passes:
            sizes, threads = (
                [choices, side, owners, first_step],
                owners * _blocks(width, SUM_CHANNELS) * LANES,
            )
            outputs = [((owners, width), dtype)]
            inputs += _launch(kernel, sizes, inputs, outputs, threads, T=dtype, TOPK=k, WIDTH=width)
        return inputs[-1]

    return d_queries, table_gradient(0, keys, d_scores, queries), table_gradient(1, values, weights, d_out)
