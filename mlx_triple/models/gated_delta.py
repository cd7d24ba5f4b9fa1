"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024) on MLX's own op: the recurrent rival to `triple`.

This file is the pattern for a new mixer: a `Layer`, its `cost`, and one line in config.py.
"""

import mlx.core as mx
import mlx.nn as nn

from .cache import State
from .config import ModelConfig
from .layers import Mixer, linear

# MLX 0.32 has Metal kernels only for heads of this size, in groups such as 16. Other shapes take its loop.
FUSED_SIZE, FUSED_HEADS = 128, 16


class Layer(Mixer):
    """For each head, M ← γ M + β (v - γ M k) ⊗ k, and y = norm(M q) ⊙ silu(z), with q and k of unit length.

    One projection makes q, k, v, z, then the logits of β and γ.
    """

    slots = ("M",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.project = linear(config.d_model, config.heads * (4 * config.state_dim + 2))
        self.gate_bias = mx.stack([mx.zeros(config.heads), mx.linspace(0, 3, config.heads)], axis=1)
        self.out = linear(config.heads * config.state_dim, config.d_model)

    def mix(self, projected: mx.array, state: State) -> mx.array:
        x = mx.unflatten(projected, -1, (len(self.gate_bias), -1))
        size = x.shape[-1] // 4
        q, k, v, z = mx.split(nn.silu(x[..., : 4 * size]), 4, axis=-1)
        q, k = (mx.fast.rms_norm(part, None, 1e-6) * size**-0.5 for part in (q, k))
        beta, gamma = (
            gate.squeeze(-1) for gate in mx.split(mx.sigmoid(x[..., -2:] + self.gate_bias), 2, axis=-1)
        )
        if state.mask is not None:
            # A mask would put MLX on its loop. These gates hold the state instead.
            beta, gamma = beta * state.mask[..., None], mx.where(state.mask[..., None], gamma, 1)
        y, state["M"] = _update([q, k, v, gamma, beta], state["M"])
        return (mx.fast.rms_norm(y, None, 1e-5) * z).flatten(2)


def _update(inputs: list[mx.array], memory: mx.array | None) -> list[mx.array]:
    """`mx.fast.gated_delta_update`, with the batch's heads regrouped if that reaches its kernels."""
    batch, _, heads, size = inputs[0].shape
    if size != FUSED_SIZE or batch * heads % FUSED_HEADS or heads == FUSED_HEADS:
        q, k, v, gamma, beta = inputs
        return mx.fast.gated_delta_update(q, k, v, gamma, beta, memory)

    def regrouped(x: mx.array, heads: int) -> mx.array:
        return mx.unflatten(x.swapaxes(1, 2).flatten(0, 1), 0, (-1, heads)).swapaxes(1, 2)

    memory = None if memory is None else memory.reshape(-1, FUSED_HEADS, size, size)
    y, memory = _update([regrouped(x, FUSED_HEADS) for x in inputs], memory)
    return [regrouped(y, heads), memory.reshape(batch, heads, size, size)]


def cost(config: ModelConfig) -> tuple[int, int]:
    """For each token, the FLOPs of a forward pass, and the values that it keeps for the backward pass."""
    heads, size = config.heads, config.state_dim
    flops = 2 * config.d_model * heads * (5 * size + 2) + 7 * heads * size * size
    # MLX's loop keeps the memory of every step.
    return flops, heads * size * (8 if size == FUSED_SIZE and mx.metal.is_available() else 8 + size)
