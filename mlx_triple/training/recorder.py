"""What happens between steps: saving, validating, logging and sampling."""

import logging
import math
import time
from contextlib import suppress
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..errors import UserError
from ..evaluation import Metrics
from .best import BestModel
from .clock import Clock
from .events import Observer
from .folder import PLOT, RunFolder
from .loop import DivergenceError, StepResult
from .metrics import MetricsLog, Row, Tracker, plot_runs
from .process import StopRequest
from .setup import Setup
from .validation import CutShort, Validator, sample

SECONDS_BETWEEN_PLOTS = 120

logger = logging.getLogger(__name__)


class Recorder:
    """Writes a run's folder. Saving comes before validating, so that a failure there loses nothing."""

    def __init__(
        self, folder: RunFolder, setup: Setup, observer: Observer, stop: StopRequest, clock: Clock | None
    ) -> None:
        self.settings, self.corpus, trainer, totals, self.prompt = setup
        self.folder, self.trainer, self.totals = folder, trainer, totals
        self.observer, self.stop, self.clock = observer, stop, clock
        self.options = self.settings.options
        self.validator = Validator(trainer, self.corpus, self.options, observer, stop)
        self._stale_validations = 0
        self.first_step = trainer.step
        self.best = BestModel(folder, trainer, self.corpus.tokenizer)
        self._saved_at = self._plotted_at = time.monotonic()
        # With step 0 on the disk, the folder can be resumed whenever it is killed from here on.
        if folder.saved_step is None:
            self.save()
        else:
            self.best.follow_checkpoint()
        self.log = MetricsLog(folder.path, trainer.step)
        if self.log.last["step"] == trainer.step:
            totals.start_row()
        self._tracker = None
        if report_to := self.options.report_to:
            self._tracker = Tracker(
                report_to, self.options.project_name, folder.path, self.settings.to_dict()
            )

    def after_step(self, result: StepResult) -> None:
        self.totals.add(result, warm=result.step > self.first_step + 1)
        overdue = 0 < 60 * self.options.save_minutes <= time.monotonic() - self._saved_at
        if overdue or self._due(self.options.save_every) or result.step == self.trainer.recipe.iters:
            self.save()
        self.observer.stepped(result.step, result.loss, self.totals.tokens_per_second)
        self.report()
        if self._due(self.options.sample_every) and self.options.sample_tokens and not self.stop.signal:
            text = sample(self.trainer.model, self.corpus.tokenizer, self.prompt, self.options)
            self.observer.sampled(result.step, text)
        if self.clock:
            self._reschedule(
                self.clock.revised_steps(result.step, self.trainer.recipe.iters, self._stale_validations)
            )

    def _reschedule(self, iters: int) -> None:
        if iters != self.trainer.recipe.iters:
            self.settings = self.settings.changed(
                iters=iters, warmup=min(self.trainer.recipe.warmup or 0, iters // 2)
            )
            self.folder.write_settings(self.settings)
            self.trainer.recipe = self.settings.recipe
            self.observer.rescheduled(iters)

    def save(self) -> None:
        """Save, unless the last update ruined the weights: the next loss would show that too late."""
        if self.folder.saved_step == self.trainer.step:
            return
        arrays = dict(tree_flatten([self.trainer.model.parameters(), self.trainer.optimizer.state]))
        if not mx.stack([mx.isfinite(array).all() for array in arrays.values()]).all():
            raise DivergenceError("a weight", self.trainer.step, self.trainer.recipe)
        if self.trainer.step:
            self.validator.check_finite()
        self.folder.save(self.trainer, self.corpus, self.totals)
        self.best.follow_checkpoint()
        self._saved_at = time.monotonic()

    def report(self) -> None:
        """Write this step's row if one is due and missing. After a kill, that may be the saved step's."""
        step, last = self.trainer.step, self.log.last
        final = step == self.trainer.recipe.iters
        validate = len(self.corpus.val) > 1 and (final or self._due(self.options.steps_per_eval))
        scored = "full_val_loss" in last and last.get("best_step", step) == self.best.step_of_run
        written = last["step"] == step and (scored or not (final and validate))
        if written or not (final or validate or self._due(self.options.steps_per_report)):
            return
        row = dict(last) if last["step"] == step else self._training_row()
        with suppress(CutShort):
            self._write(row | self._validation_row(final) if validate else row)

    def plot(self) -> None:
        self._plotted_at = time.monotonic()
        if self.log.last["step"]:
            try:
                plot_runs([self.folder.path], self.folder.path / PLOT)
            except (OSError, UserError) as error:
                logger.warning("The loss plot was not drawn: %s", error)

    def _due(self, every: int | None) -> bool:
        return every is not None and every > 0 and self.trainer.step % every == 0

    def _write(self, row: Row) -> None:
        row = {key: value for key, value in row.items() if value is not None and math.isfinite(value)}
        self.log.write(row)
        self.totals.start_row()
        self.observer.reported(row)
        if self._tracker:
            self._tracker.send(row)
        if time.monotonic() - self._plotted_at > SECONDS_BETWEEN_PLOTS:
            self.plot()

    def _training_row(self) -> Row:
        step, totals = self.trainer.step, self.totals
        return {
            "step": step,
            "train_loss": totals.loss,
            "learning_rate": self.trainer.recipe.learning_rate * self.trainer.recipe.rate_factor(step - 1),
            "grad_norm": totals.grad_norm,
            "tokens": totals.tokens,
            "seconds": round(totals.seconds, 3),
            "tokens_per_second": round(totals.tokens_per_second, 1),
        }

    def _validation_row(self, final: bool) -> Row:
        row: dict[str, Any] = {}
        if part := self.validator.score_sample():
            row |= {"val_loss": part.loss, "val_bits_per_byte": part.bits_per_byte}
            self._stale_validations += 1
            if self.best.is_beaten_by(part.loss):
                self._stale_validations = 0
                # The checkpoint is never older than the best model, which a resumed run could not repeat.
                self.save()
                self.best.replace(part.loss)
        return row | self._final_scores(part) if final else row

    def _final_scores(self, part: Metrics | None) -> Row:
        """The scores of the model that the folder gives, which need not be the last step's."""
        model = self.best.model_of_run()
        whole = self.validator.score_all(model, part if model is self.trainer.model else None)
        row: Row = {"full_val_loss": whole.loss, "full_val_bits_per_byte": whole.bits_per_byte}
        if streamed := self.validator.score_with_context(model):
            row |= {
                "full_val_loss_with_context": streamed.loss,
                "full_val_bits_per_byte_with_context": streamed.bits_per_byte,
                "full_val_tokens_with_context": streamed.tokens,
            }
        return row | {"best_step": self.best.step_of_run} if self.best.is_the_run else row
