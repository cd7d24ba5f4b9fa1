"""Small parts that the models share."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..ops.norm import EPSILON
from ..ops.retrieve_plain import gather_rows
from .cache import Slots, State, make_cache
from .config import ModelConfig

INIT_STD = 0.02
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
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.d_model, eps=EPSILON)


class Dropout:
    """Draws its masks from one key, so that a recomputed pass draws the same. Without a key it is off."""

    def __init__(self, rate: float, key: mx.array | None) -> None:
        self.keep, self.key = 1 - rate, key

    @classmethod
    def of(cls, rate: float, key: mx.array | None) -> "Dropout":
        """For one pass through a model. Without a key, it takes one from MLX's random state."""
        if rate and key is None:
            key = mx.random.randint(0, 2**31 - 1, (2,)).astype(mx.uint32)
        return cls(rate, key if rate else None)

    def split(self) -> mx.array | None:
        if self.key is None:
            return None
        self.key, key = mx.random.split(mx.stop_gradient(self.key))
        return key

    def __call__(self, x: mx.array) -> mx.array:
        key = self.split()
        return x if key is None else x * mx.random.bernoulli(self.keep, x.shape, key=key) / self.keep


class Mixer(nn.Module):
    """A layer that mixes across time: a projection, `mix`, and the projection `out`.

    It names its cache `slots`, and `mix` reads them from a `State`.
    """

    slots: Slots

    @property
    def first(self) -> nn.Module:
        return self.project

    def make_cache(self) -> Any:
        return make_cache([self.slots])[0]

    def __call__(self, x: mx.array, cache: Any = None) -> mx.array:
        """(B, T, d) to (B, T, d). Any split of a sequence through `cache` gives the same."""
        return self.out(self.mix(self.first(x), State(self.slots, iter([cache]), x.shape[1])))

    def mix(self, projected: mx.array, state: State) -> mx.array:
        raise NotImplementedError


class DepthwiseConv(nn.Module):
    """The taps that mix each channel with its own recent past. They start as a shift of some channels."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        lags = mx.array([START_LAGS[channel % len(START_LAGS)] % taps for channel in range(width)])
        self.taps = (mx.arange(taps)[::-1, None] == lags).astype(mx.float32)


class FeedForward(nn.Module):
    """The weights of down(up(x) ⊙ silu(gate(x))) or, without a gate, of down(gelu(up(x)))."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.up = linear(config.d_model, config.ffn_width, bias=config.ffn == "gelu")
        self.down = linear(config.ffn_width, config.d_model, bias=config.ffn == "gelu")
        if config.ffn == "swiglu":
            self.gate = linear(config.d_model, config.ffn_width)
