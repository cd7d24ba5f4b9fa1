"""Launch the scan kernels: their geometry, the passes of each direction, and the custom gradient.

`slots` is None for the triple scan throughout. docs/kernels.md explains the design.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from .launch import Kernel, constants

MAX_STATE = 64
MAX_SLOTS = 16
# Tokens in a float4.
TILE = 4
# A GPU's watchdog ends long launches, so a longer call becomes several. Work is tokens x heads x lanes².
MAX_TOKENS = 1 << 16
MAX_WORK = 1 << 33

Shape = tuple[int, ...]


class Passes(NamedTuple):
    summarise: Kernel
    carry: Kernel
    replay: Kernel
    summarise_back: Kernel
    carry_back: Kernel
    replay_back: Kernel


def _passes(file: str, state: str, own_headers: Sequence[str] = (), scratch: Sequence[str] = ()) -> Passes:
    """`state` has a letter for each state array. `scratch` goes from the backward summary to its replay."""
    headers = ["scan_tiles.h", "scan_steps.h", "scan_carry.h", *own_headers]
    tokens = ["sizes", "x", "gate_bias", "mask"]
    state_in, state_out, grad_in, grad_out = (
        [pattern.format(letter) for letter in state] for pattern in ("{}_in", "{}_out", "d{}_in", "d{}_out")
    )
    signatures = {
        "SUMMARISE": (tokens, ["records"]),
        "CARRY": (["sizes", "records", *state_in], state_out),
        "REPLAY": ([*tokens, *state_in], ["y", *state_out]),
        "SUMMARISE_BACK": ([*tokens, "dy", *(state_in if scratch else ())], ["records", *scratch]),
        "CARRY_BACK": (["sizes", "records", *grad_in], grad_out),
        "REPLAY_BACK": (
            [*tokens, "dy", *state_in, *grad_in, *scratch],
            ["dx", "dbias_parts", "starts", *grad_out],
        ),
    }
    return Passes(*(Kernel(file, *names, headers=headers, part=part) for part, names in signatures.items()))


TRIPLE = _passes("triple_scan", "sp")
SLOT = _passes("slot_scan", "slr", ["scan_slots.h"], ["factors"])


def state_shapes(size: int, slots: int | None) -> list[Shape]:
    """One head's state."""
    return [(size,), (size, size)] if slots is None else [(size,), (slots, size), (slots, size)]


def gate_count(slots: int | None) -> int:
    return 2 + (slots or 0)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _block(slots: int | None) -> int:
    return _round_up(slots or 1, 8)


def _lanes(size: int, slots: int | None) -> int:
    return _round_up(size, _block(slots))


def longest_chunk(size: int, slots: int | None) -> int:
    """The most tokens that need no carry. Larger states take longer chunks, so that fewer are kept."""
    lanes = _lanes(size, slots)
    return 32 if lanes == 8 else 64 if lanes <= 32 else 128


def chunk_length(tokens: int, size: int, slots: int | None) -> int:
    """About the square root of the length, which balances the serial steps within chunks and across them.

    It ignores the batch, so that a row gets the same bits alone as among others.
    """
    longest = longest_chunk(size, slots)
    if tokens <= longest:
        return _round_up(tokens, TILE)
    balanced = 16 if tokens <= 512 else 32 if tokens <= 2048 else longest
    return min(longest, max(balanced, _lanes(size, slots)))


def _geometry(teams: int, lanes: int, template: list[tuple[str, Any]]) -> dict[str, Any]:
    """Pack teams into small threadgroups of whole simdgroups, where their size allows."""
    seats = 4 if lanes == 24 else max(1, 64 // lanes)
    return {
        "template": [*template, ("TEAMS", seats)],
        "grid": (_round_up(teams, seats) * lanes, 1, 1),
        "threadgroup": (seats * lanes, 1, 1),
    }


class _Scan:
    """The launches for one shape of call, worked out once because decoding repeats a shape."""

    def __init__(
        self,
        shape: Shape,
        dtype: mx.Dtype,
        bias_dtype: mx.Dtype,
        slots: int | None,
        masked: bool,
        stateful: bool,
    ) -> None:
        batch, tokens, heads, width = shape
        gates = gate_count(slots)
        size = (width - gates) // 4
        lanes, chunk = _lanes(size, slots), chunk_length(tokens, size, slots)
        columns = lanes if slots is None else 2 * _block(slots)
        self.passes = TRIPLE if slots is None else SLOT
        self.chunks = chunks = -(-tokens // chunk)
        self.sizes = constants(batch, tokens, heads, chunks, chunk // TILE, masked, stateful)

        template = [("S", size), ("LANES", lanes)]
        if slots is not None:
            template += [("M", slots), ("BLOCK", _block(slots))]
        # The text deduces the types, but CUDA tells compiled kernels apart by their template values.
        own = [("TILES", longest_chunk(size, slots) // TILE), ("Input", dtype), ("Bias", bias_dtype)]
        self.by_chunk = _geometry(batch * chunks * heads, lanes, [*template, *own])
        self.by_row = _geometry(batch * heads * size, columns, template)

        self.y_shape: Shape = (batch, tokens, heads, slots or size)
        self.state_shapes = [(batch, heads, *part) for part in state_shapes(size, slots)]
        self.entry_shapes = [(batch, heads, chunks, *part) for part in state_shapes(size, slots)]
        # Record in scan_carry.h.
        self.records_shape: Shape = (batch, heads, chunks, lanes * columns + lanes + columns + 8)
        self.scratch_shapes = [] if slots is None else [(batch, tokens, heads, 2 * slots)]
        self.starts_shape = (self.by_chunk["grid"][0] // lanes, chunk // TILE, lanes)
        self.bias_parts_shape = (batch * chunks, heads, gates)

        # Built on the host, so that an absent argument costs no launch.
        self.no_bias = mx.array([[0.0] * gates] * heads)
        self.no_mask = constants(dtype=mx.bool_)
        self.no_state = [constants(dtype=mx.float32)] * len(self.state_shapes)

        self.differentiable = mx.custom_function(self._forward)
        self.differentiable.vjp(self._backward)

    def __call__(
        self, x: mx.array, bias: mx.array | None, state: Sequence[mx.array] | None, mask: mx.array | None
    ) -> tuple[mx.array, tuple[mx.array, ...]]:
        bias = self.no_bias if bias is None else bias
        mask = self.no_mask if mask is None else mask
        outputs: Any = self.differentiable(x, bias, mask, *(state or ()))
        return outputs[0], tuple(outputs[1 : 1 + len(self.state_shapes)])

    def _launch(
        self,
        kernel: Kernel,
        inputs: Sequence[mx.array],
        shapes: Sequence[Shape],
        first_dtype: mx.Dtype = mx.float32,
    ) -> list[mx.array]:
        carries = kernel in (self.passes.carry, self.passes.carry_back)
        return kernel(
            inputs=[self.sizes, *inputs],
            output_shapes=shapes,
            output_dtypes=[first_dtype] + [mx.float32] * (len(shapes) - 1),
            **(self.by_row if carries else self.by_chunk),
        )

    def _forward(self, x: mx.array, bias: mx.array, mask: mx.array, *state: mx.array) -> list[mx.array]:
        """y, the final state and, for the backward pass, the state that enters each of several chunks."""
        tokens, entering = [x, bias, mask], list(state or self.no_state)
        if self.chunks > 1:
            records = self._launch(self.passes.summarise, tokens, [self.records_shape])
            entering = self._launch(self.passes.carry, records + entering, self.entry_shapes)
        shapes = [self.y_shape, *self.state_shapes]
        outputs = self._launch(self.passes.replay, tokens + entering, shapes, x.dtype)
        return outputs + entering if self.chunks > 1 else outputs

    def _backward(
        self, primals: Sequence[mx.array], cotangents: Sequence[mx.array], outputs: Sequence[mx.array]
    ) -> list[mx.array]:
        x, bias, mask, *state = primals
        results = 1 + len(self.state_shapes)
        dy, *leaving = cotangents[:results]
        entering = list(outputs[results:] or state or self.no_state)
        tokens = [x, bias, mask, dy.astype(x.dtype)]
        scratch: list[mx.array] = []
        if self.chunks > 1 or self.scratch_shapes:
            inputs = tokens + entering if self.scratch_shapes else tokens
            shapes = [self.records_shape, *self.scratch_shapes]
            records, *scratch = self._launch(self.passes.summarise_back, inputs, shapes)
        if self.chunks > 1:
            leaving = self._launch(self.passes.carry_back, [records, *leaving], self.entry_shapes)
        shapes = [x.shape, self.bias_parts_shape, self.starts_shape, *self.state_shapes]
        dx, dbias, _, *dstate = self._launch(
            self.passes.replay_back, tokens + entering + leaving + scratch, shapes, x.dtype
        )
        # MLX wants a gradient for every array, the mask included.
        return [dx, dbias.sum(axis=0).astype(bias.dtype), mx.zeros_like(mask), *dstate[: len(state)]]


_scan_for = functools.lru_cache(maxsize=256)(_Scan)


def scan(
    x: mx.array,
    gate_bias: mx.array | None,
    state: Sequence[mx.array] | None,
    mask: mx.array | None,
    slots: int | None = None,
) -> tuple[mx.array, tuple[mx.array, ...]]:
    """Either scan, on arguments that `mlx_triple.ops.scan` has checked."""
    batch, tokens, heads, width = x.shape
    size = (width - gate_count(slots)) // 4
    affordable = MAX_WORK // (batch * heads * _lanes(size, slots) ** 2)
    limit = max(longest_chunk(size, slots), min(MAX_TOKENS, affordable))
    if tokens <= limit:
        bias_dtype = mx.float32 if gate_bias is None else gate_bias.dtype
        launches = _scan_for(x.shape, x.dtype, bias_dtype, slots, mask is not None, state is not None)
        return launches(x, gate_bias, state, mask)
    cuts = list(range(limit, tokens, limit))
    masks = [None] * (len(cuts) + 1) if mask is None else mx.split(mask, cuts, axis=1)
    pieces = []
    for piece, piece_mask in zip(mx.split(x, cuts, axis=1), masks, strict=True):
        y, state = scan(piece, gate_bias, state, piece_mask, slots)
        pieces.append(y)
    return mx.concatenate(pieces, axis=1), tuple(state or ())
