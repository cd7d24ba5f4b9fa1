"""The length and the weight decay that suit a corpus, for a run that was given no length."""

import logging
import math
from collections.abc import Collection

from ..data.corpus import Corpus, percent
from .plan import steps_per_epoch, tokens_per_step
from .recipe import make_recipe
from .settings import Settings

logger = logging.getLogger(__name__)

# Past this many passes validation stops improving, even under strong decay. docs/training.md has the trials.
MOST_PASSES = 10
FEWEST_STEPS = 20
# A corpus that the recipe's budget would not cover raises it, by this factor at most.
MOST_GROWTH = 2
# Up to here, text that comes round again does no harm.
HARMLESS_PASSES = 2


def most_steps(settings: Settings, corpus: Corpus) -> int:
    """The steps that the corpus is good for."""
    return max(math.ceil(MOST_PASSES * steps_per_epoch(settings, corpus)), FEWEST_STEPS)


def default_steps(settings: Settings, corpus: Corpus, tokens_of_recipe: int) -> int:
    """The recipe's steps, fewer for a small corpus and more for a large one. Chats get its tokens instead."""
    usual = settings.recipe.iters
    if corpus.train.chats:
        usual = math.ceil(usual * min(tokens_of_recipe / tokens_per_step(settings, corpus), 1))
    one_pass = math.ceil(steps_per_epoch(settings, corpus))
    return min(max(usual, min(one_pass, MOST_GROWTH * usual)), most_steps(settings, corpus))


def with_steps(settings: Settings, corpus: Corpus, steps: int, given: Collection[str]) -> Settings:
    """A run of `steps`. If it repeats its text, the weights decay fast enough to forget it within a pass."""
    settings, recipe = settings.changed(iters=steps), settings.recipe
    one_pass = max(steps_per_epoch(settings, corpus), FEWEST_STEPS)
    # The other optimizers decay norms and gates too, and tuning must not forget what it starts from.
    applies = recipe.optimizer == "muon" and not settings.options.init_from and "weight_decay" not in given
    if not applies or steps <= HARMLESS_PASSES * one_pass:
        return settings
    rate = max(
        make_recipe(settings.model.arch, settings.options.size or "tiny").learning_rate, recipe.learning_rate
    )
    return settings.changed(weight_decay=max(recipe.weight_decay, round(1 / (rate * one_pass), 2)))


def describe_coverage(settings: Settings, corpus: Corpus) -> None:
    steps, one_pass = settings.recipe.iters, steps_per_epoch(settings, corpus)
    if steps < one_pass:
        logger.info(
            f"This run reads only {percent(steps / one_pass)} of the training data. --epochs 1 reads it "
            f"all, in {math.ceil(one_pass):,} steps, and --minutes sets the time to spend."
        )
    elif steps == most_steps(settings, corpus):
        logger.info(
            f"The data is small, so the run ends after {steps / one_pass:,.0f} passes, and keeps its best "
            "model. More data would help, and --iters sets any length."
        )
