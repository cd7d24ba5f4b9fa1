"""Small parts that the models share."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..ops.retrieve_plain import gather_rows
from .config import ModelConfig

INIT_STD = 0.02
CONV_TAPS = 5
# How many tokens back each channel of a depthwise convolution looks at the start, in turn.
START_LAGS = (0, 0, 1, 0, 0, 1, 0, 2)


def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.weight = mx.random.normal((outputs, inputs), scale=INIT_STD)
    if bias:
        layer.bias = mx.zeros(outputs)
    return layer


def embedding(rows: int, width: int) -> nn.Embedding:
    table = nn.Embedding(rows, width)
    table.weight = mx.random.normal((rows, width), scale=INIT_STD)
    return table


def look_up(table: nn.Module, ids: mx.array) -> mx.array:
    """`table(ids)`, with a gradient that stays right in bfloat16. A quantized table is simply called."""
    return gather_rows(table.weight, ids) if type(table) is nn.Embedding else table(ids)


def make_norm(config: ModelConfig) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.d_model, eps=1e-5)


class Dropout:
    """Draws its masks from one key, so that a recomputed pass draws the same. Without a key it is off."""

    def __init__(self, rate: float, key: mx.array | None) -> None:
        self.keep, self.key = 1 - rate, key

    def split(self) -> mx.array | None:
        if self.key is None:
            return None
        self.key, key = mx.random.split(mx.stop_gradient(self.key))
        return key

    def __call__(self, x: mx.array) -> mx.array:
        key = self.split()
        return x if key is None else x * mx.random.bernoulli(self.keep, x.shape, key=key) / self.keep


def with_history(x: mx.array, steps: int, cache: Any, slot: int, mask: mx.array | None) -> mx.array:
    """`x` (B, T, F) behind the `steps` positions before it, which are zero at the start of a text.

    `cache[slot]` supplies them, and then keeps each row's last ones that are not padding.
    """
    if mask is not None:
        x = x * mask[:, :, None]
    if cache is None or cache[slot] is None:
        joined = mx.pad(x, [(0, 0), (steps, 0), (0, 0)])
    else:
        joined = mx.concatenate([cache[slot], x], axis=1)
    if cache is not None and mask is None:
        cache[slot] = mx.contiguous(joined[:, -steps:])
    elif cache is not None and mask is not None:
        end = mx.max(mask * mx.arange(1, x.shape[1] + 1), axis=1, keepdims=True)
        cache[slot] = mx.take_along_axis(joined, (end + mx.arange(steps))[:, :, None], axis=1)
    return joined


class CausalConv(nn.Module):
    """x + GELU(conv(x)), over positions t-4..t. The last tap is on the current token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = mx.random.normal((width, CONV_TAPS, width), scale=INIT_STD)
        self.bias = mx.zeros(width)

    def __call__(self, x: mx.array, cache: Any, slot: int, mask: mx.array | None) -> mx.array:
        return x + nn.gelu(mx.conv1d(self.window(x, cache, slot, mask), self.weight) + self.bias)

    def window(self, x: mx.array, cache: Any, slot: int, mask: mx.array | None) -> mx.array:
        return with_history(x, CONV_TAPS - 1, cache, slot, mask)


class DepthwiseConv(nn.Module):
    """Mixes each channel with its own recent past. It starts as a shift of some channels."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        lags = mx.array([START_LAGS[channel % len(START_LAGS)] % taps for channel in range(width)])
        self.taps = (mx.arange(taps)[::-1, None] == lags).astype(mx.float32)

    def __call__(self, x: mx.array, cache: Any, slot: int, mask: mx.array | None) -> mx.array:
        time = x.shape[1]
        joined = with_history(x, len(self.taps) - 1, cache, slot, mask)
        # Indexing by an integer would be a gather, and its gradient a sort and a scatter.
        *earlier, current = mx.split(self.taps, len(self.taps))
        out = x * current
        for start, tap in enumerate(earlier):
            out = out + joined[:, start : start + time] * tap
        return out


@mx.compile
def _swiglu(up: mx.array, gate: mx.array) -> mx.array:
    return up * nn.silu(gate)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = linear(config.d_model, config.ffn_width, bias=config.ffn == "gelu")
        self.down = linear(config.ffn_width, config.d_model, bias=config.ffn == "gelu")
        if config.ffn == "swiglu":
            self.gate = linear(config.d_model, config.ffn_width)

    def __call__(self, x: mx.array, drop: Dropout) -> mx.array:
        hidden = _swiglu(self.up(x), self.gate(x)) if "gate" in self else nn.gelu(self.up(x))
        return self.down(drop(hidden))


def routed(layer: nn.Linear, x: mx.array, share: mx.array) -> mx.array:
    """`layer(x)`, with each output's gradient scaled by `share` on its way to the weight, and only there."""
    out = x @ mx.stop_gradient(layer.weight).T
    through_weight = mx.stop_gradient(x) @ layer.weight.T
    out = out + share.astype(x.dtype) * (through_weight - mx.stop_gradient(through_weight))
    return out + layer.bias if "bias" in layer else out
