"""Gated top-k retrieval: which tokens followed the tokens that resemble the query?

Entry i holds a key made from token i-1 and a value made from token i. Both depend on a token alone, so
the memory stores token ids, and each id is scored once.
"""

import math
from typing import Any, cast
from weakref import WeakKeyDictionary

import mlx.core as mx
import mlx.nn as nn

from .. import ops
from ..ops import retrieve_plain
from .cache import Slots, State
from .config import ModelConfig
from .layers import linear, make_norm

START_TEMPERATURE = 8.0
_MEMORY = ("positions", "values")

# A cache belongs to one set of weights, so the key table is made once for it and not for every token.
_tables: WeakKeyDictionary[Any, tuple[mx.array, mx.array]] = WeakKeyDictionary()


def rows(table: mx.array, ids: mx.array) -> mx.array:
    """Id -1, before the text, reads row 0, which nothing then uses."""
    return cast(mx.array, retrieve_plain.gather_rows(table, mx.maximum(ids, 0)))


def _unit_rms(x: mx.array) -> mx.array:
    return mx.fast.rms_norm(x, None, 1e-20)


def _recent_ids(tokens: mx.array, state: State) -> mx.array:
    """The tokens behind the two before them, (B, T + 2), with -1 before the start of the text."""
    return state.with_history("recent", tokens[:, :, None] + 1, 2).squeeze(2) - 1


class Retrieval(nn.Module):
    """The paper's lookup, in which position t reads entries 1..t-1.

    Its cache holds the last two tokens and, for each token of the vocabulary, the positions and
    value ids of its last k entries. Older entries could never win, so the memory does not grow.
    """

    slots: Slots = ("recent", *_MEMORY)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.query = linear(config.d_model, config.key_dim)
        self.key = linear(config.d_model, config.key_dim)
        self.value = linear(config.d_model, config.d_model)
        if config.matched_start:
            self.query.weight = mx.array(self.key.weight)
        if config.identity_start:
            self.value.weight = mx.eye(config.d_model)
        if config.learned_temperature:
            self.log_temperature = mx.array([math.log(START_TEMPERATURE)])
        if config.gate:
            self.gate = linear(config.d_model, 2 if config.query == "token" else 1, bias=True)
            self.gate.bias += config.gate_bias

    def __call__(self, z: mx.array | None, tokens: mx.array, table: mx.array, state: State) -> mx.array:
        """Retrieve (B, T, d) for the query source `z`, or the previous token's embedding if it is None."""
        ids = _recent_ids(tokens, state)
        table, keys = self.tables(table, state.arrays)
        if z is None:
            z = rows(table, ids[:, 1:-1])
        found = self.look_up(_unit_rms(self.query(z)), table, keys, ids[:, :-2], ids[:, 1:-1], state)
        return found * mx.sigmoid(self.gate(z)) if "gate" in self else found

    def tables(self, table: mx.array, cache: Any) -> tuple[mx.array, mx.array]:
        """Every token's embedding and key."""
        if cache is None:
            return table, self.scaled(self.key(table))
        if cache not in _tables:
            _tables[cache] = self.tables(table, None)
        return _tables[cache]

    def scaled(self, keys: mx.array) -> mx.array:
        """Keys whose product with a query of unit RMS is the temperature times the cosine."""
        width = keys.shape[-1]
        temperature = mx.exp(self.log_temperature) if "log_temperature" in self else 8 / math.sqrt(width)
        return _unit_rms(keys) * (temperature / width)

    def look_up(
        self,
        queries: mx.array,
        table: mx.array,
        keys: mx.array,
        key_ids: mx.array,
        value_ids: mx.array,
        state: State,
    ) -> mx.array:
        memory: Any = state.read(_MEMORY)
        if state.kept and memory is None:
            memory = ops.empty_memory(len(queries), len(keys), self.top_k)
        entries = {"key_ids": key_ids, "value_ids": value_ids, "mask": state.mask}
        found, memory = ops.topk_retrieve(queries, keys, table, self.top_k, memory=memory, **entries)
        if memory is not None:
            state.write(_MEMORY, memory)
        # The value projection is linear, so it follows the weighted sum of embeddings.
        return self.value(found)


class TokenRetrieval(Retrieval):
    """The lookup of `triple`: the current token asks, and reads entries 1..t.

    The paper's previous-token lookup is this one a step earlier, so one search serves both. Each has a
    gate, read from the final hidden state.
    """

    slots = (*Retrieval.slots, "found")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.norm = make_norm(config)

    def __call__(self, z: mx.array | None, tokens: mx.array, table: mx.array, state: State) -> mx.array:
        assert z is not None, "the gates need the final hidden state"
        ids = _recent_ids(tokens, state)
        table, keys = self.tables(table, state.arrays)
        queries = _unit_rms(self.query(rows(table, tokens)))
        found = self.look_up(queries, table, keys, ids[:, 1:-1], tokens, state)
        both = state.with_history("found", found, 1)
        amount, lag = mx.split(mx.sigmoid(self.gate(z)), 2, axis=-1)
        return amount * self.norm(found + lag * (both[:, :-1] - found))
