"""The default model: the triple layer, its block, the phrase lookup, and the model with its cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import ops
from ..errors import UserError
from ..ops import lookup
from ..ops.activations import log_softmax
from ..ops.lookup_plain import BUCKETS, FEATURES, LONGEST, SCORER_RATE, SCORER_UNITS, untrusted
from ..ops.phrase import extend_history
from .branch import enter, leave
from .cache import NO_STATE, Slots, State, make_cache, open_cache
from .config import ModelConfig
from .layers import DepthwiseConv, Dropout, FeedForward, Mixer, embedding, linear, look_up, make_norm
from .phrases import Prediction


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
    """The biases of λ and γ. When `spread`, s is mostly the latest token, and pairs last 2 to 20 tokens."""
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


class PhraseLookup(nn.Module):
    """Finds where the latest phrase stood before, and weighs the tokens that followed it there.

    The search reads tokens alone. A small network then gives each match a weight, from its length, distance
    and evidence, the other matches, the hidden state, and how likely its token is to the language model.
    """

    slots: Slots = ("expected", "surprises")  # the latest log-probabilities, and the latest tokens' losses
    search_slots: Slots = ("history", "best")  # earlier ids plus one, and the previous position's best match

    def __init__(
        self, d_model: int, matches: int = 24, history: int = 65_536, given_trust: bool = True
    ) -> None:
        super().__init__()
        if matches < 2:
            raise UserError(f"matches must be 2 or more, not {matches}")
        self.k, self.window, self.given_trust = matches, history, given_trust

        def start(rows: int, scale: float, direct: Sequence[float] = ()) -> mx.array:
            """Weights into the scorer's units. The last unit is linear, and its weights are `direct`."""
            units = mx.random.normal((rows, SCORER_UNITS - 1), scale=scale)
            return mx.concatenate([units, mx.array([*direct] or [0.0] * rows)[:, None]], axis=1) / SCORER_RATE

        # A match starts out heavier if it is long, near, surprising, highly ranked and likely. Its features
        # are its bucket, then its distance, the root of its evidence, that evidence, and its relative length.
        by_length = [4 * index / len(BUCKETS) - 1.5 for index in range(len(BUCKETS))]
        self.from_match = start(FEATURES, 0.15, [*by_length, -0.2, 0.0, 0.3, 0.3])
        self.from_rank = start(matches, 0.1, [-math.log1p(rank) for rank in range(matches - 1)] + [-0.3])
        self.from_network = start(1, 0.1, [0.35])
        self.from_counts = start(len(BUCKETS), 0.05)
        self.from_hidden = start(d_model, 0.02)
        self.to_weight = mx.random.normal((SCORER_UNITS - 1, 1), scale=0.05) / SCORER_RATE

    def __call__(
        self,
        tokens: mx.array,
        hidden: mx.array,
        logits: mx.array,
        cache: list[Any] | None = None,
        context: ops.PhraseIndex | None = None,
    ) -> mx.array:
        """From any model's last hidden state and logits (B, T, vocabulary) to the mixture's logits."""
        own, searched = open_cache([self.slots, self.search_slots], cache, tokens.shape[1])
        return self.predict(tokens, hidden, logits, self.search(tokens, searched, context), own).logits()

    def make_cache(self) -> list[Any]:
        return make_cache([self.slots, self.search_slots])

    def history(self, batch: int, state: State) -> Any:
        fresh = state.kept and state["history"] is None
        return mx.zeros((batch, self.window + LONGEST - 1), mx.int32) if fresh else state["history"]

    def search(self, tokens: mx.array, state: State, context: ops.PhraseIndex | None = None) -> ops.Matches:
        """The history's k matches, then the context's.

        The k-th is the previous position's best match, so that the lookup can skip a token, such as a marker.
        """
        history, k = self.history(len(tokens), state), self.k
        found, _ = ops.phrase_match(tokens, k, BUCKETS, history, state.mask, window=self.window)
        found, state["history"], state["best"] = lookup.advance(
            found, tokens, history, state["best"], state.mask
        )
        if context is None:
            return found
        far = context.search(tokens, k - 1, BUCKETS, history, state.mask)
        # The context ends before the oldest token that a history can hold, and has no k-th match.
        far = far._replace(positions=far.positions - self.window - 1)
        empty = mx.zeros((*tokens.shape, 1), mx.int32)
        return ops.Matches(
            *(mx.concatenate([*pair, empty], axis=-1) for pair in zip(found, far, strict=True))
        )

    def predict(
        self, tokens: mx.array, hidden: mx.array, logits: mx.array, matches: ops.Matches, state: State
    ) -> Prediction:
        log_probs = log_softmax(logits)
        evidence = self.evidence(log_probs, tokens, matches.lengths, state)
        log_weights = lookup.weigh(log_probs, hidden @ self.from_hidden, matches, evidence, self.scorer)
        return Prediction(log_probs, matches.tokens, log_weights)

    def evidence(self, log_probs: mx.array, tokens: mx.array, lengths: mx.array, state: State) -> mx.array:
        """The network's summed loss over each match's phrase."""
        found, after = lookup.evidence(log_probs, tokens, lengths, state.read(self.slots), state.mask)
        state.write(self.slots, after)
        if self.given_trust and lengths.shape[-1] == self.k:
            return found
        # With a context only the longest matches are given trust, or one surprising token of the history
        # would weigh as much as a long match there.
        trusted = (lengths == lengths.max(axis=-1, keepdims=True)) & self.given_trust
        return mx.where(trusted, found, untrusted(found, lengths, log_probs.shape[-1]))

    @property
    def scorer(self) -> list[mx.array]:
        return [self.from_match, self.from_rank, self.from_counts, self.from_network, self.to_weight]


class LanguageModel(nn.Module):
    """Strictly causal, with tied output weights, and usable as it is by mlx-lm."""

    def __init__(self, config: ModelConfig, make_mixer: Callable[[ModelConfig], Mixer]) -> None:
        super().__init__()
        self.config = config
        self.embed = embedding(config.vocab_size, config.d_model)
        self.add_layers(make_mixer)
        self.final_norm = make_norm(config)
        if config.phrase_lookup:
            self.phrases = PhraseLookup(config.d_model, config.matches, config.history, config.given_trust)

    def add_layers(self, make_mixer: Callable[[ModelConfig], Mixer]) -> None:
        self.layers = [Block(self.config, make_mixer(self.config)) for _ in range(self.config.layers)]

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Logits (B, T, vocabulary) for tokens (B, T). Any split of a text through `cache` gives the same."""
        logits = self.predict(tokens, cache, self.search(tokens, cache)).logits()
        return logits.astype(self.final_norm.weight.dtype)

    def search(
        self, tokens: mx.array, cache: list[Any] | None = None, context: ops.PhraseIndex | None = None
    ) -> ops.Matches | None:
        """The lookup's matches. Call it outside `mx.compile` with a context, or for speed on a CPU."""
        check_tokens(tokens)
        if "phrases" not in self:
            return None
        (state,) = open_cache([PhraseLookup.search_slots], cache and cache[-1:], tokens.shape[1])
        return self.phrases.search(tokens, state, context)

    def predict(self, tokens: mx.array, cache: list[Any] | None, matches: ops.Matches | None) -> Prediction:
        hidden = self.hidden(tokens, cache)
        if matches is None:
            return Prediction(self.head(hidden))
        return self.phrases.predict(
            tokens, hidden, self.head(hidden), matches, self.lookup_state(tokens, cache)
        )

    def read(self, tokens: mx.array, cache: list[Any]) -> None:
        """Advance the cache over a prompt. The lookup scores its last phrase, and only stores the rest."""
        tail = LONGEST + 1
        if "phrases" in self and tokens.shape[1] > tail and cache[-1].make_mask(1) is None:
            (state,) = open_cache([PhraseLookup.search_slots], cache[-1:], tokens.shape[1])
            state["history"] = extend_history(self.phrases.history(len(tokens), state), tokens[:, :-tail])
            hidden, tokens = self.hidden(tokens, cache)[:, -tail:], tokens[:, -tail:]
            matches = self.phrases.search(tokens, state)
            self.phrases.predict(tokens, hidden, self.head(hidden), matches, self.lookup_state(tokens, cache))
        else:
            self.predict(tokens, cache, self.search(tokens, cache))

    def lookup_state(self, tokens: mx.array, cache: list[Any] | None) -> State:
        return open_cache([PhraseLookup.slots], cache and cache[-2:], tokens.shape[1])[0]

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
        """The layers' caches, then the lookup's two."""
        return make_cache(self.layout()) + (self.phrases.make_cache() if "phrases" in self else [])


def check_tokens(tokens: object) -> None:
    if not isinstance(tokens, mx.array) or tokens.ndim != 2:
        raise UserError("tokens must be an MLX array of shape (batch, time), such as mx.array([ids])")
