"""The two recurrences."""

from collections.abc import Sequence

import mlx.core as mx

from . import scan_plain


def triple_scan(
    x: mx.array,
    gate_bias: mx.array | None = None,
    state: Sequence[mx.array] | None = None,
    mask: mx.array | None = None,
) -> tuple[mx.array, tuple[mx.array, ...]]:
    return scan_plain.triple_scan(x, gate_bias, state, mask)


def slot_scan(
    x: mx.array,
    gate_bias: mx.array | None = None,
    state: Sequence[mx.array] | None = None,
    mask: mx.array | None = None,
    *,
    slots: int = 8,
) -> tuple[mx.array, tuple[mx.array, ...]]:
    return scan_plain.slot_scan(x, gate_bias, state, mask, slots)
