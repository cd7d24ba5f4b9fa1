"""What each step of a run trains on: windows of the text, or the groups of its trie."""

import logging
import math
from dataclasses import replace

import numpy as np

from ..data.batches import BatchSource, WindowSource
from ..data.corpus import Corpus
from ..data.stream import TokenStream
from ..errors import UserError
from ..models.config import ModelConfig
from ..support.fields import LARGEST
from ..trie.config import TrieConfig
from ..trie.corpus_trie import CorpusTrie, check_size
from ..trie.objective import TrieSource
from ..trie.routing import RoutedWindows
from ..trie.suffixes import blocks
from .recipe import DEFAULT_WARMUP_SHARE, Recipe
from .settings import Settings

log = logging.getLogger(__name__)

# Without --steps-per-eval a run validates ten times, within these bounds on the steps between.
EVALUATIONS, EVAL_BOUNDS = 10, (100, 1000)


def plan_steps(settings: Settings, corpus: Corpus) -> tuple[BatchSource, Settings]:
    """The data of each step, and the settings with every length in steps, as they are saved."""
    recipe, options = settings.recipe, settings.options
    accumulation = options.grad_accumulation_steps
    windows = WindowSource(corpus.train, recipe.batch_size, recipe.seq_len, options.seed, accumulation)
    if options.epochs is not None:
        if (steps := math.ceil(options.epochs * windows.steps_per_epoch)) > LARGEST:
            raise UserError(f"--epochs {options.epochs:g} is more than {LARGEST:.0e} steps")
        recipe = replace(recipe, iters=steps)
    source, recipe = make_source(settings.trie, corpus.train, settings.model, recipe, options.seed, windows)
    if recipe.warmup is None:
        recipe = replace(recipe, warmup=round(DEFAULT_WARMUP_SHARE * recipe.iters))
    if options.steps_per_eval is None:
        interval = min(max(recipe.iters // EVALUATIONS, EVAL_BOUNDS[0]), EVAL_BOUNDS[1])
        options = replace(options, steps_per_eval=interval)
    return source, replace(settings, recipe=recipe, options=options)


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
        recipe = replace(recipe, iters=source.steps_in(config.super_epochs))
    if config.warmup_super_epochs is not None:
        steps = round(config.warmup_super_epochs * source.steps_in(1))
        recipe = replace(recipe, warmup=min(steps, recipe.iters // 2))
    return source, recipe


def _build(stream: TokenStream, depth: int) -> CorpusTrie:
    check_size(len(stream))
    return CorpusTrie(stream.segments(), depth)


def _has_masked_text(stream: TokenStream) -> bool:
    """Whether the stream leaves any token unscored but the one that opens it, which is BOS."""
    parts = (stream.codes[block] for block in blocks(0, len(stream.codes)))
    return any(np.any((part < 0) & (part != stream.codes[0])) for part in parts)
