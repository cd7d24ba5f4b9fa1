"""The scans in ordinary MLX operations, for CPUs and for states too large for the kernels.

Time is cut into chunks. Within a chunk a recurrence is a product with a triangular matrix of gate
products; between chunks it is the same recurrence again, on the chunks' summaries. Arrays are float32
and laid out (batch, heads, time, ...).
"""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from .activations import tanh

CHUNK = 16
# A logit whose sigmoid is exactly 1, so that the step keeps the state and writes nothing.
HOLD = 1e4


def triple_scan(
    x: mx.array, gate_bias: mx.array | None, state: Sequence[mx.array] | None, mask: mx.array | None
) -> tuple[mx.array, tuple[mx.array, mx.array]]:
    """See `mlx_triple.ops.triple_scan`."""
    s, pairs = state or (None, None)
    a, b, l, r, logits = _activate(x, gate_bias, mask, gates=2)
    lam, gamma, state_take, memory_take = _gates(logits)
    before, s = _recur(lam, state_take * a, s)
    read, pairs = _read_memory(gamma, l, before, memory_take * b, pairs)
    return (r * read).swapaxes(1, 2).astype(x.dtype), (s, pairs)


def slot_scan(
    x: mx.array,
    gate_bias: mx.array | None,
    state: Sequence[mx.array] | None,
    mask: mx.array | None,
    slots: int,
) -> tuple[mx.array, tuple[mx.array, mx.array, mx.array]]:
    """See `mlx_triple.ops.slot_scan`."""
    s, left, right = (state[0], state[1].swapaxes(2, 3), state[2].swapaxes(2, 3)) if state else (None,) * 3
    a, b, l, r, logits = _activate(x, gate_bias, mask, gates=2 + slots)
    logits, choice = mx.split(logits, [2], axis=-1)
    lam, keep, state_take, memory_take = _gates(logits)
    before, s = _recur(lam, state_take * a, s)
    write = memory_take * mx.softmax(choice, axis=-1)
    read_left, left = _read_memory(keep, l, before, write, left)
    read_right, right = _read_memory(keep, r, b, write, right)
    y = (read_left * read_right).swapaxes(1, 2).astype(x.dtype)
    return y, (s, left.swapaxes(2, 3), right.swapaxes(2, 3))


def _activate(x: mx.array, bias: mx.array | None, mask: mx.array | None, gates: int) -> list[mx.array]:
    """Split the projection into a, b, l, r (B, H, T, S) and the gate logits (B, H, T, gates)."""
    size = (x.shape[-1] - gates) // 4
    x = x.astype(mx.float32)
    if mask is not None:
        x = mx.where(mask[:, :, None, None], x, mx.where(mx.arange(x.shape[-1]) < 4 * size, 0.0, HOLD))
    *vectors, logits = mx.split(x.swapaxes(1, 2), [size, 2 * size, 3 * size, 4 * size], axis=-1)
    if bias is not None:
        logits = logits + bias[:, None]
    return [*map(tanh, vectors), logits]


def _gates(logits: mx.array) -> list[mx.array]:
    """λ, γ, 1 - λ and 1 - γ. The split keeps `mx.compile` from taking a sigmoid again for each feature."""
    return list(mx.split(mx.sigmoid(mx.concatenate([logits, -logits], axis=-1)), 4, axis=-1))


def _recur(gates: mx.array, inputs: mx.array, first: mx.array | None) -> tuple[mx.array, mx.array]:
    """h_t = gates_t h_{t-1} + inputs_t, for gates (B, H, T, 1) and inputs (B, H, T, F).

    Returns the state before each step, (B, H, T, F), and after the last, (B, H, F).
    """
    batch, heads, time, width = inputs.shape
    if time == 1:
        if first is None:
            return mx.zeros_like(inputs), inputs.squeeze(2)
        return first[:, :, None], (gates * first[:, :, None] + inputs).squeeze(2)
    decay, lead = _decays(gates)
    local, local_end = _split_last(decay @ _chunks(inputs))
    lead, lead_end = _split_last(lead)
    entering, last = _recur(lead_end.squeeze(3), local_end.squeeze(3), first)
    entering = entering[:, :, :, None]
    before = mx.concatenate([entering, local + lead * entering], axis=3)
    return before.reshape(batch, heads, -1, width)[:, :, :time], last


def _read_memory(
    gates: mx.array, q: mx.array, k: mx.array, v: mx.array, first: mx.array | None
) -> tuple[mx.array, mx.array]:
    """P_t = gates_t P_{t-1} + k_t v_tᵀ. Returns every q_tᵀ P_t, (B, H, T, V), and the last P (B, H, K, V)."""
    batch, heads, time, width = v.shape
    if time == 1:
        last = k.swapaxes(2, 3) * v if first is None else gates * first + k.swapaxes(2, 3) * v
        return q @ last, last
    decay, lead = _decays(gates)
    q, k, v = _chunks(q), _chunks(k), _chunks(v)
    written = k.swapaxes(3, 4) @ (decay[:, :, :, -1:].swapaxes(3, 4) * v)
    entering, last = _recur(
        lead[:, :, :, -1], written.flatten(3), None if first is None else first.flatten(2)
    )
    read = ((q @ k.swapaxes(3, 4)) * decay) @ v + lead * (q @ entering.reshape(written.shape))
    return read.reshape(batch, heads, -1, width)[:, :, :time], last.reshape(batch, heads, -1, width)


def _chunks(x: mx.array, fill: float = 0.0) -> mx.array:
    """(B, H, T, F) as (B, H, chunks, C, F), with the last chunk filled up."""
    size = min(CHUNK, x.shape[2])
    if spare := -x.shape[2] % size:
        x = mx.pad(x, [(0, 0), (0, 0), (0, spare), (0, 0)], constant_values=fill)
    return mx.unflatten(x, 2, (-1, size))


def _split_last(x: mx.array) -> list[mx.array]:
    return list(mx.split(x, [x.shape[3] - 1], axis=3))


def _decays(gates: mx.array) -> tuple[mx.array, mx.array]:
    """What is left at step t of a chunk: of step j's input, (..., C, C), and of the entering state."""
    gates = _chunks(gates, fill=1.0)
    decay = cast(mx.array, _gate_products(gates))
    return decay, gates[:, :, :, :1] * decay[..., :1]


@mx.custom_function
def _gate_products(gates: mx.array) -> mx.array:
    """D[t, j] = gates_{j+1} ... gates_t for j <= t, else 0. Without logarithms, a gate may be exactly 0."""
    below = np.tri(gates.shape[3], k=-1, dtype=np.float32)
    return mx.cumprod(gates * mx.array(below) + mx.array(1 - below), axis=3) * mx.array(1 - below.T)


@_gate_products.vjp
def _gate_products_vjp(gates: mx.array, cotangent: mx.array, decay: mx.array) -> mx.array:
    # D[t, j] = D[t, u] gates_u D[u-1, j], which avoids the division by a gate in cumprod's own gradient.
    earlier = mx.array(np.eye(gates.shape[3], k=-1, dtype=np.float32)) @ decay
    return mx.sum((decay.swapaxes(3, 4) @ cotangent) * earlier, axis=-1, keepdims=True)
