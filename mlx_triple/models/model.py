"""The language model that every architecture is a configuration of."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import UserError
from .block import Block, BlockCache
from .config import ModelConfig
from .layers import CausalConv, Dropout, embedding, linear, look_up, make_norm
from .retrieval import TokenRetrieval


class LanguageModel(nn.Module):
    """Strictly causal, with tied output weights, and usable as it is by mlx-lm."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = embedding(config.vocab_size, config.d_model)
        if config.max_positions:
            self.position = embedding(config.max_positions, config.d_model)
        if config.conv:
            self.conv = CausalConv(config.d_model)
        self.layers = [Block(config, config.retrieves_in(index)) for index in range(config.layers)]
        self.final_norm = make_norm(config)
        if config.query == "token":
            self.retrieval = TokenRetrieval(config)
        elif config.query != "none" and config.fusion == "logits":
            self.retrieval_norm = make_norm(config)
        if config.side_layer:
            self.side = Block(dataclasses.replace(config, mixer="dense", ffn="gelu"), retrieves=False)
            self.side_input = linear(config.d_model, config.heads * config.state_dim)
            self.side_norm = make_norm(config)

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        """Logits (B, T, vocabulary) for tokens (B, T). Any split of a text through `cache` gives the same."""
        return self.head(self.hidden(tokens, cache))

    def head(self, hidden: mx.array) -> mx.array:
        return self.embed.as_linear(hidden)

    def make_cache(self) -> list[Any]:
        """Stock mlx-lm caches, in the order that `hidden` takes them. Zeros in them mean a fresh text."""
        from mlx_lm.models.cache import ArraysCache

        caches = [ArraysCache(1) for name in ("position", "conv") if name in self]
        for block in [*self.layers, self.side] if "side" in self else self.layers:
            caches += [part for part in block.make_cache() if part is not None]
        return [*caches, ArraysCache(TokenRetrieval.CACHE_SLOTS)] if "retrieval" in self else caches

    def hidden(
        self,
        tokens: mx.array,
        cache: list[Any] | None = None,
        *,
        key: mx.array | None = None,
        checkpoint: bool = False,
        key_share: mx.array | None = None,
    ) -> mx.array:
        """What `head` turns into logits, (B, T, d).

        `key` seeds dropout in training mode. `checkpoint` recomputes each layer in the backward pass.
        `key_share` (layers or 1, B, T) routes gradients by depth: a position's gradient reaches the key
        weights times its share, and the value weights times the rest.
        """
        if not isinstance(tokens, mx.array) or tokens.ndim != 2:
            raise UserError("tokens must be an MLX array of shape (batch, time), such as mx.array([ids])")
        if not (self.training and self.config.dropout):
            key = None
        elif key is None:
            key = mx.random.randint(0, 2**31 - 1, (2,)).astype(mx.uint32)
        drop = Dropout(self.config.dropout, key)
        caches = iter(cache or ())
        shares = [
            None if key_share is None else key_share[i % len(key_share)] for i in range(len(self.layers))
        ]
        tokens = tokens.astype(mx.int32)
        # Indexing also serves a quantized embedding, and costs nothing in a model that never reads it.
        plain = type(self.embed) is nn.Embedding
        table = self.embed.weight if plain else self.embed(mx.arange(self.config.vocab_size))

        x = embedded = look_up(self.embed, tokens)
        if "position" in self:
            x = x + self.position(self._positions(len(tokens), tokens.shape[1], next(caches, None)))
        x = drop(x)
        if "conv" in self:
            x = self._convolve(x, next(caches, None))

        retrieved = []
        for block, share in zip(self.layers, shares, strict=True):
            if checkpoint:
                x, *found = nn.utils.checkpoint(block)(x, tokens, table, drop.split(), share)
            else:
                x, *found = block(x, tokens, table, drop.split(), share, cache=_take(block, caches))
            retrieved += found

        # Logit fusion is linear, so its terms are added here and reach the vocabulary in one projection.
        hidden = self.final_norm(x)
        if retrieved:
            hidden = hidden + self.retrieval_norm(sum(retrieved[1:], retrieved[0]) / len(retrieved))
        if "side" in self:
            a = self.side_input(embedded)
            (side,) = self.side(hidden, tokens, table, drop.split(), a=a, cache=_take(self.side, caches))
            hidden = hidden + self.side_norm(side)
        if "retrieval" in self:
            hidden = hidden + self.retrieval(hidden, tokens, table, next(caches, None), shares[-1])
        return hidden

    def _positions(self, batch: int, time: int, cache: Any) -> mx.array:
        if cache is None:
            self.config.check_length(time)
            return mx.arange(time)
        mask = cache.make_mask(time)
        counts = mx.arange(1, time + 1)[None] if mask is None else mx.cumsum(mask.astype(mx.int32), axis=1)
        if cache[0] is not None:
            counts = counts + cache[0]
        self.config.check_length(int(counts.max()))
        cache[0] = mx.broadcast_to(counts[:, -1:], (batch, 1))
        cache.advance(time)
        return mx.maximum(counts - 1, 0)

    def _convolve(self, x: mx.array, cache: Any) -> mx.array:
        if cache is None:
            return self.conv(x, None, 0, None)
        out = self.conv(x, cache, 0, cache.make_mask(x.shape[1]))
        cache.advance(x.shape[1])
        return out


def _take(block: Block, caches: Iterator[Any]) -> BlockCache:
    """The block's own caches, from the front of the model's list."""
    config = block.config
    needs = (not config.attends or config.layer_conv, config.attends, "retrieval" in block)
    return BlockCache(*(next(caches, None) if needed else None for needed in needs))
