"""Where `train` meets the trie."""

import dataclasses
import logging

import numpy as np

from ..data.stream import TokenStream
from ..errors import UserError
from ..models.config import ModelConfig
from ..training.batch import BatchSource
from ..training.recipe import Recipe
from .config import TrieConfig
from .corpus_trie import CorpusTrie, check_size
from .objective import TrieSource
from .routing import RoutedWindows
from .suffixes import blocks

log = logging.getLogger(__name__)


def make_source(
    config: TrieConfig,
    stream: TokenStream,
    model: ModelConfig,
    recipe: Recipe,
    seed: int,
    windows: BatchSource,
) -> tuple[BatchSource, Recipe]:
    """What to train on, and `recipe` with the lengths that `config` gives in super-epochs turned into steps.

    `stream` is the training split, and `windows` is plain window training on it.
    """
    config.check_model(model)
    if config.objective == "windows":
        if config.routing == "off":
            return windows, recipe
        trie = _build(stream, recipe.seq_len) if config.routing == "per-leaf" else None
        return RoutedWindows(windows, config, trie), recipe

    if _has_masked_text(stream):
        raise UserError("--objective trie counts every token of the text, so it cannot take --mask-prompt")
    trie = _build(stream, config.depth or recipe.seq_len)
    source = TrieSource(trie, config, model.vocab_size, recipe.batch_size, seed)
    log.info(
        f"A super-epoch is {source.steps_per_epoch:,} steps and {source.tokens_per_super_epoch:,} tokens."
    )
    if config.super_epochs is not None:
        recipe = dataclasses.replace(recipe, iters=source.steps_in(config.super_epochs))
    if config.warmup_super_epochs is not None:
        steps = round(config.warmup_super_epochs * source.steps_in(1))
        recipe = dataclasses.replace(recipe, warmup=min(steps, recipe.iters // 2))
    return source, recipe


def _build(stream: TokenStream, depth: int) -> CorpusTrie:
    check_size(len(stream))
    return CorpusTrie(stream.segments(), depth)


def _has_masked_text(stream: TokenStream) -> bool:
    """Whether the stream leaves any token unscored but the one that opens it, which is BOS."""
    parts = (stream.codes[block] for block in blocks(0, len(stream.codes)))
    return any(np.any((part < 0) & (part != stream.codes[0])) for part in parts)
