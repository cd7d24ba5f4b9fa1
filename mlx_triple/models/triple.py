"""The default model: the triple layer, the block around it, and the language model with its cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import ops
from ..errors import UserError
from .branch import enter, leave
from .cache import NO_STATE, Slots, State, make_cache, open_cache
from .config import ModelConfig
from .layers import DepthwiseConv, Dropout, FeedForward, Mixer, embedding, linear, look_up, make_norm


class TripleLayer(Mixer):
    """For each head, a running state s and a memory P of the pairs (earlier state, token).

        P ← γ P + (1 - γ) s ⊗ b        s ← λ s + (1 - λ) a        y = r ⊙ (lᵀ P)

    One projection makes everything that the scan reads: a, b, l, r, then the logits of λ and γ.
    """

    slots: Slots = ("s", "P")

    def __init__(self, d_model: int, heads: int = 4, state_dim: int = 16, spread_gates: bool = True) -> None:
        super().__init__()
        self.project = linear(d_model, heads * (4 * state_dim + 2))
        self.gate_bias = start_of_gates(heads, 2, spread_gates)
        self.out = linear(heads * state_dim, d_model)

    def mix(self, projected: mx.array, state: State) -> mx.array:
        x = mx.unflatten(projected, -1, (len(self.gate_bias), -1))
        y, final = ops.triple_scan(x, self.gate_bias, state.read(self.slots), state.mask)
        state.write(self.slots, final)
        return y.flatten(2)


def start_of_gates(heads: int, gates: int, spread: bool) -> mx.array:
    """When `spread`, the running state is mostly the latest token, and pairs last from 2 tokens to 20."""
    bias = mx.zeros((heads, gates))
    if spread:
        bias[:, 0] = -2.0
        bias[:, 1] = mx.linspace(0, 3, heads)
    return bias


class Block(nn.Module):
    """A mixer, then a feed-forward network behind a short convolution.

        x ← x + mixer(norm(x))        x ← x + ffn(conv(ffn_norm(x)))

    `enter` runs a branch up to its first projection, and `leave` adds its last projection to x.
    """

    def __init__(self, config: ModelConfig, mixer: Mixer) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.norm = make_norm(config)
        self.mixer = mixer
        self.ffn_norm = make_norm(config)
        self.ffn = FeedForward(config)
        if config.layer_conv:
            self.conv = DepthwiseConv(config.d_model, config.layer_conv)

    @property
    def slots(self) -> Slots:
        return (*self.mixer.slots, "conv") if "conv" in self else self.mixer.slots

    def __call__(self, x: mx.array, key: mx.array | None = None, state: State = NO_STATE) -> mx.array:
        drop = Dropout(self.dropout, key)
        projected, x = enter(x, self.norm, self.mixer.first)
        x = leave(x, self.mixer.out, self.mixer.mix(projected, state), drop)
        return self.feed_forward(x, drop, state)

    def feed_forward(self, x: mx.array, drop: Dropout, state: State) -> mx.array:
        ffn, taps = self.ffn, self.conv.taps if "conv" in self else None
        hidden, x = enter(x, self.ffn_norm, ffn.up, ffn.get("gate"), taps, state)
        return leave(x, ffn.down, drop(hidden if "gate" in ffn else nn.gelu(hidden)), drop)


class Prediction(NamedTuple):
    network: mx.array

    def logits(self, temp: float | mx.array = 1.0) -> mx.array:
        return self.network


class LanguageModel(nn.Module):
    """Strictly causal, with tied output weights, and usable as it is by mlx-lm."""

    def __init__(self, config: ModelConfig, make_mixer: Callable[[ModelConfig], Mixer]) -> None:
        super().__init__()
        self.config = config
        self.embed = embedding(config.vocab_size, config.d_model)
        self.add_layers(make_mixer)
        self.final_norm = make_norm(config)

    def add_layers(self, make_mixer: Callable[[ModelConfig], Mixer]) -> None:
        self.layers = [Block(self.config, make_mixer(self.config)) for _ in range(self.config.layers)]

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Logits (B, T, vocabulary) for tokens (B, T). Any split of a text through `cache` gives the same."""
        return self.predict(tokens, cache, self.search(tokens, cache)).logits()

    def search(self, tokens: mx.array, cache: list[Any] | None = None, context: Any = None) -> Any:
        return None

    def predict(self, tokens: mx.array, cache: list[Any] | None, matches: Any) -> Prediction:
        return Prediction(self.head(self.hidden(tokens, cache)))

    def head(self, hidden: mx.array) -> mx.array:
        return self.embed.as_linear(hidden)

    def hidden(
        self,
        tokens: mx.array,
        cache: list[Any] | None = None,
        *,
        key: mx.array | None = None,
        checkpoint: bool = False,
    ) -> mx.array:
        """What `head` turns into logits, (B, T, d).

        `key` seeds dropout in training mode. `checkpoint` recomputes each layer in the backward pass.
        """
        check_tokens(tokens)
        drop = Dropout.of(self.config.dropout if self.training else 0, key)
        states = open_cache(self.layout(), cache, tokens.shape[1])
        return self.run_layers(tokens.astype(mx.int32), states, drop, checkpoint)

    def run_layers(self, tokens: mx.array, states: list[State], drop: Dropout, checkpoint: bool) -> mx.array:
        x = drop(look_up(self.embed, tokens))
        for block, state in zip(self.layers, states, strict=True):
            x = nn.utils.checkpoint(block)(x, drop.split()) if checkpoint else block(x, drop.split(), state)
        return self.final_norm(x)

    def layout(self) -> list[Slots]:
        return [block.slots for block in self.layers]

    def make_cache(self) -> list[Any]:
        return make_cache(self.layout())


def check_tokens(tokens: object) -> None:
    if not isinstance(tokens, mx.array) or tokens.ndim != 2:
        raise UserError("tokens must be an MLX array of shape (batch, time), such as mx.array([ids])")
