"""One layer of any model: a mixer, an optional lookup and a feed-forward network."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .config import ModelConfig
from .layers import DepthwiseConv, Dropout, FeedForward, linear, make_norm
from .mixers import Attention, Recurrence
from .retrieval import Retrieval

# The slots before it in a layer's ArraysCache are the recurrence's.
CONV_SLOT = -1


class BlockCache(NamedTuple):
    """A layer's stock mlx-lm caches, or None for each that it does not need."""

    state: Any = None
    attention: Any = None
    memory: Any = None


class Block(nn.Module):
    def __init__(self, config: ModelConfig, retrieves: bool) -> None:
        super().__init__()
        self.config = config
        self.norm = make_norm(config)
        self.mixer = Attention(config) if config.attends else Recurrence(config)
        self.ffn_norm = make_norm(config)
        self.ffn = FeedForward(config)
        if config.layer_conv:
            self.conv = DepthwiseConv(config.d_model, config.layer_conv)
        if retrieves:
            self.retrieval = Retrieval(config)
            if config.fusion == "concat":
                self.fuse = linear(2 * config.d_model, config.d_model)
        elif config.retrieves_in(config.layers - 1):
            # The paper's parameter counts include retrieval weights in the layers that never retrieve.
            self.idle = Retrieval(config)

    def make_cache(self) -> BlockCache:
        from mlx_lm.models.cache import ArraysCache, KVCache

        slots = (0 if self.config.attends else self.mixer.states) + ("conv" in self)
        return BlockCache(
            ArraysCache(slots) if slots else None,
            KVCache() if self.config.attends else None,
            ArraysCache(Retrieval.CACHE_SLOTS) if "retrieval" in self else None,
        )

    def __call__(
        self,
        x: mx.array,
        tokens: mx.array,
        table: mx.array,
        key: mx.array | None = None,
        key_share: mx.array | None = None,
        a: mx.array | None = None,
        cache: BlockCache | None = None,
    ) -> list[mx.array]:
        """The new residual stream, followed by what was retrieved if that goes to the logits.

        `table` is the embedding table, `key` the dropout key, and `a` as for `Recurrence`.
        """
        state, attention, memory = cache or BlockCache()
        mask = None if state is None else state.make_mask(x.shape[1])
        drop = Dropout(self.config.dropout, key)

        u = self.norm(x)
        if isinstance(self.mixer, Attention):
            update = self.mixer(u, attention, key_share)
        else:
            update = self.mixer(u, state, mask, a)

        for_logits = []
        if "retrieval" in self:
            source = {"parallel": u, "serial": x + update, "previous": None}[self.config.query]
            found = self.retrieval(source, mx.stop_gradient(tokens), table, memory, key_share)
            if self.config.fusion == "sum":
                update = update + found
            elif self.config.fusion == "concat":
                update = self.fuse(mx.concatenate([update, found], axis=-1))
            else:
                for_logits = [found]
        x = x + drop(update)

        u = self.ffn_norm(x)
        if "conv" in self:
            u = self.conv(u, state, CONV_SLOT, mask)
        if state is not None:
            state.advance(x.shape[1])
        return [x + drop(self.ffn(u, drop)), *for_logits]
