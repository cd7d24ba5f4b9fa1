"""`--minutes`: measure this machine, choose what makes the most of the time, and keep to it."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..data.corpus import Corpus
from ..errors import UserError
from ..models.cost import parameters_of
from .budget import FEWEST_STEPS, most_steps, with_steps
from .loop import Trainer
from .plan import check_fit, eval_interval, tokens_per_step
from .settings import Settings
from .validation import STREAM_TOKENS

logger = logging.getLogger(__name__)

# `small` overtakes `tiny` at this many tokens a parameter, where it is this many times slower. A size that
# costs more of the tokens needs more in proportion.
TOKENS_PER_PARAMETER, USUAL_SLOWDOWN = 0.7, 2.5
# A batch starts near the tokens of the small recipes, and doubles while that leaves enough steps.
FIRST_BATCH_TOKENS, ENOUGH_STEPS, MOST_BATCH_GROWTH = 768, 2000, 8
TIMED_STEPS, TIMED_SECONDS = 3, 0.5
SCORING_COST = 0.45  # of a batch, in training steps
FINAL_SHARE = 0.1  # of the time, which the last validation may take
CLOSING_SECONDS = 2.0  # for the last save, the plot and the sample
# As shares of the time: how often the pace is checked, and the miss that changes the number of steps.
CHECK_SHARE, TOLERANCE = 0.05, 0.05
CHECKS_AVERAGED = 4
PATIENCE = 3  # validations in a row that bring nothing


class _Option(NamedTuple):
    settings: Settings
    step_seconds: float


class Clock:
    """The time of one new run, which counts from when this is made."""

    def __init__(self, minutes: float, now: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self.now = 60 * minutes, now
        self._deadline = now() + self.seconds - CLOSING_SECONDS
        self._checks: list[tuple[int, float]] = []  # the step and the time of each
        self._ending = False

    def choose(
        self,
        sizes: Sequence[Settings],
        corpus: Corpus,
        given: Collection[str],
        make_trainer: Callable[[Settings], Trainer],
    ) -> Settings:
        """The largest of `sizes` that the time and the data can feed, with its batch and its steps."""
        self._corpus, self._make_trainer = corpus, make_trainer
        chosen = self._with_batch(sizes[0], "batch_size" in given)
        for larger in sizes[1:]:
            needed = TOKENS_PER_PARAMETER * parameters_of(larger.model)
            # It would be no faster than the smaller one, so it may not be worth measuring.
            if self._tokens(chosen) < needed or not _fits(larger, corpus):
                break
            option = self._with_batch(larger, "batch_size" in given)
            slowdown = self._tokens(chosen) / self._tokens(option)
            if self._tokens(option) < needed * max(slowdown / USUAL_SLOWDOWN, 1):
                break
            chosen = option
        settings = with_steps(self._bound_final(chosen), corpus, self._steps(chosen), given)
        self._most_steps, self._final_steps = most_steps(settings, corpus), self._final_cost(settings)
        recipe, speed = settings.recipe, tokens_per_step(settings, corpus) / chosen.step_seconds
        size = f"--size {settings.options.size} " if settings.options.size else ""
        logger.info(
            f"At {speed:,.0f} tokens/s, --minutes {self.seconds / 60:g} chooses {size}"
            f"--batch-size {recipe.batch_size} --iters {recipe.iters} --weight-decay {recipe.weight_decay:g}."
        )
        return settings

    def revised_steps(self, step: int, iters: int, stale_validations: int) -> int:
        """The run's length after `step`: `iters`, unless the pace has changed or validation has stalled."""
        if self._ending or step == iters:
            return iters
        if stale_validations >= PATIENCE:
            self._ending = True
            logger.info("Validation has stopped improving, so the run ends early.")
            return min(iters, step + math.ceil(step / 10))
        now = self.now()
        if self._checks and now - self._checks[-1][1] < CHECK_SHARE * self.seconds:
            return iters
        self._checks.append((step, now))
        if len(self._checks) == 1:
            return iters
        since, then = self._checks[-CHECKS_AVERAGED - 1 :][0]
        pace = (now - then) / (step - since)
        possible = min(step + (self._deadline - now) / pace - self._final_steps, self._most_steps)
        return (
            max(int(possible), step + 1) if abs(possible - iters) * pace > TOLERANCE * self.seconds else iters
        )

    def _with_batch(self, settings: Settings, is_given: bool) -> _Option:
        if is_given:
            return self._measure(settings)
        usual = settings.recipe.batch_size
        row = tokens_per_step(settings, self._corpus) / usual
        option = self._measure(settings.changed(batch_size=min(math.ceil(FIRST_BATCH_TOKENS / row), usual)))
        while self._steps(option) >= 2 * ENOUGH_STEPS:
            doubled = settings.changed(batch_size=2 * option.settings.recipe.batch_size)
            if doubled.recipe.batch_size > MOST_BATCH_GROWTH * usual or not _fits(doubled, self._corpus):
                break
            option = self._measure(doubled)
        return option

    def _measure(self, settings: Settings) -> _Option:
        """The first step compiles, as may a few more on chats: hence the median."""
        results = self._make_trainer(settings.changed(iters=100)).run()
        next(results)
        seconds, last = [], self.now()
        for _ in results:
            seconds.append(self.now() - last)
            last += seconds[-1]
            enough = len(seconds) >= TIMED_STEPS and sum(seconds) >= TIMED_SECONDS
            if enough or sum(seconds) >= CHECK_SHARE * self.seconds:
                break
        return _Option(settings, statistics.median(seconds))

    def _tokens(self, option: _Option) -> float:
        return self._steps(option) * tokens_per_step(option.settings, self._corpus)

    def _steps(self, option: _Option) -> int:
        """As many as the data is good for, or as there is time for beside validation."""
        settings = self._bound_final(option)
        steps = (self._deadline - self.now()) / option.step_seconds - self._final_cost(settings)
        if interval := eval_interval(settings.changed(iters=max(int(steps), 1)), self._corpus):
            steps /= (
                1 + SCORING_COST * min(settings.options.val_batches, self._val_batches(settings)) / interval
            )
        return min(max(int(steps), FEWEST_STEPS), most_steps(settings, self._corpus))

    def _bound_final(self, option: _Option) -> Settings:
        settings, options = option.settings, option.settings.options
        batches = int(FINAL_SHARE * self.seconds / (SCORING_COST * option.step_seconds))
        if options.final_val_batches or batches >= self._val_batches(settings):
            return settings
        return settings.changed(final_val_batches=max(batches, options.val_batches))

    def _val_batches(self, settings: Settings) -> float:
        return len(self._corpus.val) / self._batch_tokens(settings)

    def _batch_tokens(self, settings: Settings) -> float:
        return tokens_per_step(settings, self._corpus) / settings.options.grad_accumulation_steps

    def _final_cost(self, settings: Settings) -> float:
        """In training steps: the whole validation text in windows, and its start with context."""
        batches = min(self._val_batches(settings), settings.options.final_val_batches or math.inf)
        streamed = min(batches, STREAM_TOKENS / self._batch_tokens(settings))
        streamed *= 1 if settings.model.takes_any_length else 2  # its windows overlap by half
        return SCORING_COST * (batches + streamed) / settings.options.grad_accumulation_steps


def _fits(settings: Settings, corpus: Corpus) -> bool:
    try:
        check_fit(settings, 1, corpus.train.chats)
    except UserError:
        return False
    return True
