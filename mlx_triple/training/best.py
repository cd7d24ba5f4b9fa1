"""The model with the lowest validation loss, which is what a run folder gives to whoever opens it."""

import logging
import math
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import runs
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..models.triple import LanguageModel
from ..support import storage
from .folder import ForeignWeights, RunFolder, read_trained
from .loop import Trainer

BEST = "best"

logger = logging.getLogger(__name__)


class BestModel:
    """Kept in `best/`, alone, and from format 2 on as the folder's own weights. Either copy mends the other.

    Until there is a validation, the folder's weights are those of the latest checkpoint.
    """

    def __init__(self, folder: RunFolder, trainer: Trainer, tokenizer: Tokenizer) -> None:
        self.folder, self.trainer, self.tokenizer = folder, trainer, tokenizer
        self.is_the_run = folder.version > 1
        self.notes: dict[str, Any] = {}  # its `step` and `val_loss`
        self._alone = folder.path / BEST
        self._homes = [self._alone, folder.path] if self.is_the_run else [self._alone]
        self._mend()

    @property
    def step_of_run(self) -> int:
        """The step whose weights the folder gives once it is saved."""
        return self.notes["step"] if self.is_the_run and self.notes else self.trainer.step

    def model_of_run(self) -> LanguageModel:
        is_latest = self.step_of_run == self.trainer.step
        return self.trainer.model if is_latest else runs.load_model(self.folder.path)

    def is_beaten_by(self, loss: float) -> bool:
        return loss < self.notes.get("val_loss", math.inf)

    def replace(self, loss: float) -> None:
        self.notes = {"step": self.trainer.step, "val_loss": loss}
        for home in self._homes:
            self._write(home, runs.weights_of(self.trainer.model), self.notes)

    def follow_checkpoint(self) -> None:
        if self.is_the_run and not self.notes:
            self._write(self.folder.path, runs.weights_of(self.trainer.model), {"step": self.trainer.step})

    def _mend(self) -> None:
        """Undo damage, and a kill between the writing of the two copies."""
        copies = {home: copy for home in self._homes if (copy := self._read(home))}
        if self._alone not in copies:
            shutil.rmtree(self._alone, ignore_errors=True)
        if scored := [copy for copy in copies.values() if "val_loss" in copy[1]]:
            weights, self.notes = min(scored, key=lambda copy: copy[1]["val_loss"])
            for home in self._homes:
                if home not in copies or copies[home][1] != self.notes:
                    self._write(home, weights, self.notes)

    def _read(self, home: Path) -> tuple[dict[str, mx.array], dict[str, Any]] | None:
        if not (home / runs.WEIGHTS).exists():
            return None
        try:
            runs.load(home.absolute())
            return read_trained(home)
        except ForeignWeights:
            raise
        except UserError as error:
            logger.warning("%s. It is replaced with the best model that is left.", error)
            return None

    def _write(self, home: Path, weights: dict[str, mx.array], notes: dict[str, Any]) -> None:
        with self.folder.saving(notes["step"]):
            if home.exists():
                storage.write_arrays(home / runs.WEIGHTS, weights, notes)
                return
            partial, config = storage.partial_path(home), self.trainer.model.config
            shutil.rmtree(partial, ignore_errors=True)
            runs.describe_model(
                partial, config, self.tokenizer, self.trainer.recipe.seq_len, self.folder.version
            )
            storage.write_arrays(partial / runs.WEIGHTS, weights, notes)
            partial.rename(home)
