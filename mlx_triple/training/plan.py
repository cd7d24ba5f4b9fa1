"""What each step of a run trains on, windows of the text or groups of its trie, and whether it fits."""

import logging
import math
from dataclasses import replace

import numpy as np

from ..data.batches import PASS_TOKENS_PER_ROW, BatchSource, WindowSource
from ..data.corpus import Corpus
from ..data.histories import WithHistories
from ..data.stream import TokenStream
from ..errors import UserError
from ..models.config import ModelConfig
from ..models.memory import Workload, check_memory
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
# It also validates once a pass, since a small corpus is learnt by heart in a few.
SHORTEST_INTERVAL = 10


def steps_per_epoch(settings: Settings, corpus: Corpus) -> float:
    return _windows(settings, corpus).steps_per_epoch


def tokens_per_step(settings: Settings, corpus: Corpus) -> float:
    """The mean, without the padding of chats."""
    text, recipe = corpus.train, settings.recipe
    row = min(len(text) / len(text.spans), recipe.seq_len) if text.chats else recipe.seq_len
    return row * recipe.batch_size * settings.options.grad_accumulation_steps


def eval_interval(settings: Settings, corpus: Corpus) -> int:
    if settings.options.steps_per_eval is not None:
        return settings.options.steps_per_eval
    tenth = min(max(settings.recipe.iters // EVALUATIONS, EVAL_BOUNDS[0]), EVAL_BOUNDS[1])
    return min(tenth, max(math.ceil(steps_per_epoch(settings, corpus)), SHORTEST_INTERVAL))


def check_fit(settings: Settings, processes: int, chats: bool) -> None:
    """Refuse a batch that the device cannot hold. Long chats are passed a few at a time."""
    recipe, options = settings.recipe, settings.options
    rows = recipe.batch_size
    if chats:
        rows = min(max(PASS_TOKENS_PER_ROW * rows // recipe.seq_len, 1), rows)
    rows, micro_batches = -(-rows // processes), options.grad_accumulation_steps
    work = Workload(
        "train", recipe.seq_len, rows, options.dtype, recipe.optimizer, options.grad_checkpoint, micro_batches
    )
    advice = "--batch-size (--grad-accumulation-steps makes up for it) or --seq-len"
    advice += "" if options.grad_checkpoint else ", or add --grad-checkpoint"
    check_memory(settings.model, work, advice)


def _windows(settings: Settings, corpus: Corpus) -> WindowSource:
    recipe, options = settings.recipe, settings.options
    # In format 1 the optimizer also steps when there is nothing to score.
    order = options.seed, options.grad_accumulation_steps, float(settings.data.version == 1)
    return WindowSource(corpus.train, recipe.batch_size, recipe.seq_len, *order)


def plan_steps(settings: Settings, corpus: Corpus) -> tuple[BatchSource, Settings]:
    """The data of each step, and the settings with every length in steps, as they are saved."""
    recipe, options, windows = settings.recipe, settings.options, _windows(settings, corpus)
    if options.epochs is not None:
        if (steps := math.ceil(options.epochs * windows.steps_per_epoch)) > LARGEST:
            raise UserError(f"--epochs {options.epochs:g} is more than {LARGEST:.0e} steps")
        recipe = replace(recipe, iters=steps)
    source: BatchSource = windows
    if settings.model.phrase_lookup:
        source = WithHistories(windows, corpus.train, settings.model.history, options.seed)
    source, recipe = make_source(settings.trie, corpus.train, settings.model, recipe, options.seed, source)
    if recipe.warmup is None:
        recipe = replace(recipe, warmup=round(DEFAULT_WARMUP_SHARE * recipe.iters))
    settings = replace(settings, recipe=recipe)
    return source, settings.changed(steps_per_eval=eval_interval(settings, corpus))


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
