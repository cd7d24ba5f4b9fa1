"""The calls on which the scan kernels must agree with the plain path before they are used."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from .scan_kernel import gate_count, longest_chunk, state_shapes
from .selfcheck import Probe, normal

HEADS = 4


def _probe(name: str, size: int, slots: int | None, batch: int, tokens: int, *, full: bool) -> Probe:
    """A float32 call. A `full` one has an initial state, padding and saturated inputs."""
    gates = gate_count(slots)
    x = normal((batch, tokens, HEADS, 4 * size + gates), 1)
    # Slow gates, so that an error in one chunk reaches the next.
    bias = normal((HEADS, gates), 2) + 2
    state, mask = [], None
    if full:
        x = mx.where(normal(x.shape, 3) > 2.5, 100 * x, x)
        mask = (normal((batch, tokens), 4) > -1) | (mx.arange(tokens) == 0)
        state = [normal((batch, HEADS, *part), 5 + i) for i, part in enumerate(state_shapes(size, slots))]

    def call(scan: Callable[..., Any], x: mx.array, bias: mx.array, *state: mx.array) -> Any:
        return scan(x, bias, state or None, mask, *([] if slots is None else [slots]))

    return Probe(name, call, [x, bias, *state], backward=tokens > 1)


def probes(dtype: mx.Dtype, bias_dtype: mx.Dtype, size: int, slots: int | None = None) -> Iterator[Probe]:
    for probe in (
        _probe("several chunks", size, slots, 2, longest_chunk(size, slots) + 7, full=True),
        _probe("one chunk", size, slots, 2, 9, full=False),
        _probe("decoding", size, slots, 1, 1, full=True),
    ):
        x, bias, *state = probe.arrays
        yield probe._replace(arrays=[x.astype(dtype), bias.astype(bias_dtype), *state])


def workload(size: int, slots: int | None = None) -> Probe:
    return _probe(f"batch 8, length 512, {HEADS} heads", size, slots, 8, 512, full=False)
