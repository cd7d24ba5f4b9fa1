"""The paper's family: position tables, the full convolution, slot memory, retrieval and the side layer."""

import dataclasses
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from .. import ops
from .cache import NO_STATE, Slots, State
from .config import CONV_TAPS, ModelConfig
from .layers import INIT_STD, Dropout, Mixer, embedding, linear, look_up, make_norm
from .retrieval import Retrieval, TokenRetrieval
from .triple import Block, LanguageModel, TripleLayer, start_of_gates


class SlotLayer(Mixer):
    """The triple layer with slots in place of the pair memory. Their logits follow those of λ and γ."""

    slots = ("s", "L", "R")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.project = linear(config.d_model, config.heads * (4 * config.state_dim + 2 + config.slots))
        self.gate_bias = start_of_gates(config.heads, 2 + config.slots, config.spread_gates)
        self.out = linear(config.heads * config.slots, config.d_model)

    def mix(self, projected: mx.array, state: State) -> mx.array:
        heads, gates = self.gate_bias.shape
        x = mx.unflatten(projected, -1, (heads, -1))
        y, final = ops.slot_scan(x, self.gate_bias, state.read(self.slots), state.mask, slots=gates - 2)
        state.write(self.slots, final)
        return y.flatten(2)


class CausalConv(nn.Module):
    """x + GELU(conv(x)), over positions t-4..t. The last tap is on the current token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = mx.random.normal((width, CONV_TAPS, width), scale=INIT_STD)
        self.bias = mx.zeros(width)

    def __call__(self, x: mx.array, state: State) -> mx.array:
        return x + nn.gelu(mx.conv1d(self.window(x, state), self.weight) + self.bias)

    def window(self, x: mx.array, state: State) -> mx.array:
        return state.with_history("conv", x, CONV_TAPS - 1)


class PaperBlock(Block):
    """A block that may also retrieve."""

    def __init__(self, config: ModelConfig, mixer: Mixer, retrieves: bool) -> None:
        super().__init__(config, mixer)
        self.query, self.fusion = config.query, config.fusion
        if retrieves:
            self.retrieval = Retrieval(config)
            if config.fusion == "concat":
                self.fuse = linear(2 * config.d_model, config.d_model)
        elif config.retrieves_in(config.layers - 1):
            # The paper's parameter counts include retrieval weights in the layers that never retrieve.
            self.idle = Retrieval(config)

    def retrieving(
        self,
        x: mx.array,
        tokens: mx.array,
        table: mx.array,
        key: mx.array | None,
        state: State = NO_STATE,
        memory: State = NO_STATE,
    ) -> list[mx.array]:
        """The new residual stream, followed by what was retrieved if that goes to the logits."""
        if "retrieval" not in self:
            return [self(x, key, state)]
        drop, u = Dropout(self.dropout, key), self.norm(x)
        update = self.mixer.out(self.mixer.mix(self.mixer.first(u), state))
        source = {"parallel": u, "serial": x + update, "previous": None}[self.query]
        found = self.retrieval(source, mx.stop_gradient(tokens), table, memory)
        if self.fusion == "sum":
            update = update + found
        elif self.fusion == "concat":
            update = self.fuse(mx.concatenate([update, found], axis=-1))
        x = self.feed_forward(x + drop(update), drop, state)
        return [x, found] if self.fusion == "logits" else [x]


class SideBlock(Block):
    """A triple layer on the final hidden state, whose input to the running state is given."""

    def __init__(self, config: ModelConfig) -> None:
        mixer = TripleLayer(config.d_model, config.heads, config.state_dim, config.spread_gates)
        super().__init__(dataclasses.replace(config, ffn="gelu"), mixer)

    def beside(self, x: mx.array, a: mx.array, drop: Dropout, state: State) -> mx.array:
        mixer = self.mixer
        own, a = (
            mx.unflatten(part, -1, (len(mixer.gate_bias), -1)) for part in (mixer.project(self.norm(x)), a)
        )
        both = mx.concatenate([a, own[..., a.shape[-1] :]], axis=-1)
        return self.feed_forward(x + drop(mixer.out(mixer.mix(both.flatten(2), state))), drop, state)


class PaperModel(LanguageModel):
    """The default model's frame with any of the paper's parts, as the config chooses."""

    def add_layers(self, make_mixer: Callable[[ModelConfig], Mixer]) -> None:
        config = self.config
        if config.max_positions:
            self.position = embedding(config.max_positions, config.d_model)
        if config.conv:
            self.conv = CausalConv(config.d_model)
        retrieves = map(config.retrieves_in, range(config.layers))
        self.layers = [PaperBlock(config, make_mixer(config), own) for own in retrieves]
        if config.query == "token":
            self.retrieval = TokenRetrieval(config)
        elif config.query != "none" and config.fusion == "logits":
            self.retrieval_norm = make_norm(config)
        if config.side_layer:
            self.side = SideBlock(config)
            self.side_input = linear(config.d_model, config.heads * config.state_dim)
            self.side_norm = make_norm(config)

    def layout(self) -> list[Slots]:
        """A part that the model lacks has no slots."""
        layout: list[Slots] = [(name,) * (name in self) for name in ("position", "conv")]
        for block in self.layers:
            layout += [block.slots, Retrieval.slots if "retrieval" in block else ()]
        return layout + [self[name].slots if name in self else () for name in ("side", "retrieval")]

    def run_layers(self, tokens: mx.array, states: list[State], drop: Dropout, checkpoint: bool) -> mx.array:
        position, conv, *of_layers, side, retrieval = states
        # Indexing also serves a quantized embedding, and costs nothing in a model that never reads it.
        plain = type(self.embed) is nn.Embedding
        table = self.embed.weight if plain else self.embed(mx.arange(self.config.vocab_size))

        x = embedded = look_up(self.embed, tokens)
        if "position" in self:
            x = x + self.position(self._positions(len(tokens), tokens.shape[1], position))
        x = drop(x)
        if "conv" in self:
            x = self.conv(x, conv)

        retrieved = []
        for block, *own in zip(self.layers, of_layers[::2], of_layers[1::2], strict=True):
            if checkpoint:
                x, *found = nn.utils.checkpoint(block, block.retrieving)(x, tokens, table, drop.split())
            else:
                x, *found = block.retrieving(x, tokens, table, drop.split(), *own)
            retrieved += found

        # Logit fusion is linear, so its terms are added here and reach the vocabulary in one projection.
        hidden = self.final_norm(x)
        if retrieved:
            hidden = hidden + self.retrieval_norm(sum(retrieved[1:], retrieved[0]) / len(retrieved))
        if "side" in self:
            own_drop = Dropout(self.config.dropout, drop.split())
            hidden = hidden + self.side_norm(
                self.side.beside(hidden, self.side_input(embedded), own_drop, side)
            )
        if "retrieval" in self:
            hidden = hidden + self.retrieval(hidden, tokens, table, retrieval)
        return hidden

    def _positions(self, batch: int, time: int, state: State) -> mx.array:
        if not state.kept:
            self.config.check_length(time)
            return mx.arange(time)
        mask = state.mask
        counts = mx.arange(1, time + 1)[None] if mask is None else mx.cumsum(mask.astype(mx.int32), axis=1)
        if state["position"] is not None:
            counts = counts + state["position"]
        self.config.check_length(int(counts.max()))
        state["position"] = mx.broadcast_to(counts[:, -1:], (batch, 1))
        return mx.maximum(counts - 1, 0)
