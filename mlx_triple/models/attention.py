"""Attention, the mixer of the baselines."""

import math

import mlx.core as mx
import mlx.nn as nn

from .cache import KV, State
from .config import ModelConfig
from .layers import Mixer, linear


class Attention(Mixer):
    """Fused causal attention: the paper's, with biases, or with rotary positions and none."""

    slots = (KV,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.rotary = config.mixer == "rotary"
        self.qkv = linear(config.d_model, 3 * config.d_model, bias=not self.rotary)
        if not self.rotary:
            # The authors' attention keeps PyTorch's Xavier start, and is 0.08 bits a byte worse for it.
            bound = math.sqrt(6 / sum(self.qkv.weight.shape))
            self.qkv.weight = mx.random.uniform(-bound, bound, self.qkv.weight.shape)
        self.out = linear(config.d_model, config.d_model, bias=not self.rotary)

    @property
    def first(self) -> nn.Module:
        return self.qkv

    def mix(self, projected: mx.array, state: State) -> mx.array:
        time, cache = projected.shape[1], state.kv
        q, k, v = mx.split(mx.unflatten(projected, -1, (3 * self.heads, -1)).swapaxes(1, 2), 3, axis=1)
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
        return y.swapaxes(1, 2).flatten(2)
