"""The layers that mix across time: the triple recurrence, and attention as its baseline."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import ops
from .config import ModelConfig
from .layers import linear, routed


class Recurrence(nn.Module):
    """A running state with a dense pair memory or a slot memory, in the first slots of an `ArraysCache`.

    One projection makes everything that the scan reads. Each head's rows are a, b, l, r, then the logits
    of λ, γ and the slots.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.slots = config.slots if config.mixer == "slot" else 0
        self.states = 3 if self.slots else 2
        self.project = linear(config.d_model, config.heads * (4 * config.state_dim + 2 + self.slots))
        self.gate_bias = mx.zeros((config.heads, 2 + self.slots))
        if config.spread_gates:
            # The running state is mostly the latest token, and pairs last from 2 tokens to 20.
            self.gate_bias[:, 0] = -2.0
            self.gate_bias[:, 1] = mx.linspace(0, 3, config.heads)
        self.out = linear(config.heads * (self.slots or config.state_dim), config.d_model)

    def __call__(self, u: mx.array, cache: Any, mask: mx.array | None, a: mx.array | None = None) -> mx.array:
        """`a` (B, T, H·S), if given, replaces the layer's own input to the running state."""
        x = mx.unflatten(self.project(u), -1, (self.heads, -1))
        if a is not None:
            a = mx.unflatten(a, -1, (self.heads, -1))
            x = mx.concatenate([a, x[..., a.shape[-1] :]], axis=-1)
        state = None if cache is None or cache[0] is None else cache[: self.states]
        if self.slots:
            y, state = ops.slot_scan(x, self.gate_bias, state, mask, slots=self.slots)
        else:
            y, state = ops.triple_scan(x, self.gate_bias, state, mask)
        if cache is not None:
            cache[: self.states] = state
        return self.out(y.flatten(2))


class Attention(nn.Module):
    """Fused causal attention: the paper's, with biases, or with rotary positions and none."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.rotary = config.mixer == "rotary"
        self.qkv = linear(config.d_model, 3 * config.d_model, bias=not self.rotary)
        self.out = linear(config.d_model, config.d_model, bias=not self.rotary)

    def __call__(self, u: mx.array, cache: Any, key_share: mx.array | None) -> mx.array:
        _, time, width = u.shape
        if key_share is None:
            qkv = self.qkv(u)
        else:
            shares = mx.stack([mx.ones_like(key_share), key_share, 1 - key_share], axis=-1)
            qkv = routed(self.qkv, u, mx.repeat(shares, width, axis=-1))
        q, k, v = mx.split(mx.unflatten(qkv, -1, (3 * self.heads, -1)).swapaxes(1, 2), 3, axis=1)
        if self.rotary:
            offset = 0 if cache is None else cache.offset
            q, k = (
                mx.fast.rope(x, x.shape[-1], traditional=False, base=10_000.0, scale=1.0, offset=offset)
                for x in (q, k)
            )
        scale = q.shape[-1] ** -0.5
        if cache is None:
            y = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal")
        else:
            # mlx-lm's form also reads quantized caches. Training, which has no cache, never imports it.
            from mlx_lm.models.base import scaled_dot_product_attention

            mask = cache.make_mask(time, return_array=False, window_size=None)
            k, v = cache.update_and_fetch(k, v)
            y = scaled_dot_product_attention(q, k, v, cache, scale, mask)
        return self.out(y.swapaxes(1, 2).flatten(2))
