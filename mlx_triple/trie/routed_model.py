"""Depth routing in the model: a position's gradient trains the keys by its share, and the values by the rest.

The forward pass and the gradient to earlier layers are untouched.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..models.attention import Attention
from ..models.retrieval import Retrieval, rows
from ..models.triple import LanguageModel
from ..ops import retrieve_plain


@contextmanager
def routed(model: LanguageModel, key_share: mx.array | None) -> Iterator[None]:
    """Route the gradients that are taken in the block by `key_share`, (layers or 1, B, T)."""
    with ExitStack() as undo:

        def swap(module: nn.Module, name: str, method: Callable[..., mx.array], share: mx.array) -> None:
            vars(module)[name] = partial(method, module, share)
            undo.callback(vars(module).pop, name)

        for index, block in enumerate(model.layers if key_share is not None else ()):
            assert key_share is not None
            share = key_share[index % len(key_share)]
            if isinstance(block.mixer, Attention):
                swap(block.mixer, "qkv", _qkv, share)
            if "retrieval" in block:
                # The paper's lookup writes an entry a step late.
                swap(block.retrieval, "look_up", _look_up, mx.roll(share, 1, axis=1))
            if "retrieval" in model and block is model.layers[-1]:
                swap(model.retrieval, "look_up", _look_up, share)
        yield


def _linear(layer: nn.Linear, x: mx.array, share: mx.array) -> mx.array:
    """`layer(x)`, with each output's gradient scaled by `share` on its way to the weight, and only there."""
    out = x @ mx.stop_gradient(layer.weight).T
    through_weight = mx.stop_gradient(x) @ layer.weight.T
    out = out + share.astype(x.dtype) * (through_weight - mx.stop_gradient(through_weight))
    return out + layer.bias if "bias" in layer else out


def _qkv(attention: Attention, share: mx.array, x: mx.array) -> mx.array:
    shares = mx.stack([mx.ones_like(share), share, 1 - share], axis=-1)
    return _linear(attention["qkv"], x, mx.repeat(shares, x.shape[-1], axis=-1))


def _look_up(retrieval: Retrieval, share: mx.array, *arguments: Any) -> mx.array:
    """`Retrieval.look_up` from a key and a value for each entry, so that each has its own gradient."""
    queries, table, keys, key_ids, value_ids, _ = arguments
    entries = mx.arange(key_ids.size).reshape(key_ids.shape)
    chosen, _ = retrieve_plain.select(queries, keys, retrieval.top_k, key_ids, entries, None)
    keys = retrieval.scaled(_linear(retrieval.key, rows(table, key_ids), share[:, :, None]))
    values = _linear(retrieval.value, rows(table, value_ids), 1 - share[:, :, None])
    keys, values = (x.flatten(0, 1)[chosen.value_ids] for x in (keys, values))
    return retrieve_plain.attend(queries, keys, values, chosen.found)
