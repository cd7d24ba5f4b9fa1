"""A run folder: its lock, its settings and its checkpoint. docs/training.md gives the format.

A checkpoint is one optimizer file, which holds the latest weights too, and `model.safetensors` is the best
model. In format 1 that file holds the latest weights instead, and names the optimizer file that is theirs.
"""

import dataclasses
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from .. import runs
from ..data.corpus import Corpus
from ..errors import UserError
from ..support import storage
from .events import Totals
from .loop import Trainer
from .metrics import METRICS
from .settings import Settings

SETTINGS = "settings.json"
LOCK = ".lock"
PLOT = "loss.png"
LATEST = "weights."  # before the names of the weights in an optimizer file


class SaveError(UserError):
    """The disk refused a checkpoint."""


def check_writable(path: Path) -> None:
    nearest = next(parent for parent in (path, *path.absolute().parents) if parent.exists())
    if not nearest.is_dir():
        raise UserError(f"cannot write a run to {path}: {nearest} is a file")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"cannot write a run to {path}: {nearest} is not writable")


class Checkpoint(NamedTuple):
    folder: Path
    step: int
    weights: dict[str, mx.array]
    optimizer_state: dict[str, mx.array]
    fingerprints: dict[str, str]
    train_tokens: int
    totals: Totals

    def restore(self, trainer: Trainer) -> None:
        runs.set_weights(trainer.model, self.weights, self.folder)
        saved, fresh = self.optimizer_state, dict(tree_flatten(trainer.optimizer.state))
        if {name: fresh[name].shape for name in fresh} != {name: saved[name].shape for name in saved}:
            raise UserError(f"{self.folder} is damaged: its optimizer state does not fit its {SETTINGS}")
        trainer.optimizer.state = tree_map_with_path(lambda name, _: saved[name], trainer.optimizer.state)
        trainer.step = self.step


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved_step: int | None = None

    @cached_property
    def version(self) -> int:
        """A run keeps the format that it began in."""
        return runs.read_config(self.path)["format_version"] if self.has_begun else runs.FORMAT_VERSION

    @classmethod
    def fresh(cls, arch: str) -> "RunFolder":
        """Make a folder under runs/ that no other process has."""
        stem = f"{arch}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = runs.DEFAULT_PARENT / (stem if attempt == 1 else f"{stem}-{attempt}")
            with suppress(FileExistsError):
                path.mkdir(parents=True)
                break
        return cls(path)

    def check_unused(self) -> None:
        check_writable(self.path)
        if (self.path / SETTINGS).exists():
            raise UserError(f"{self.path} already holds a run: add --resume to continue it, or change --out")
        # Finder leaves a .DS_Store in any folder that it has shown.
        leftovers = (LOCK, storage.partial_path(self.path / SETTINGS).name, ".DS_Store")
        if self.path.exists() and any(file.name not in leftovers for file in self.path.iterdir()):
            raise UserError(f"{self.path} is not empty, and train overwrites nothing: change --out")

    def check_resumable(self) -> None:
        if self.has_begun or not (self.path / SETTINGS).exists():
            runs.model_config(self.path.absolute())
        if not (self.path / SETTINGS).exists():
            raise UserError(
                f"{self.path} holds a model but no training state ({SETTINGS} is missing), so it cannot be "
                "resumed. --init-from starts a new run from its weights."
            )
        check_writable(self.path)

    @property
    def has_begun(self) -> bool:
        """False for a run that was killed before it saved step 0, which only its settings describe."""
        return (self.path / runs.WEIGHTS).exists() or (self.path / METRICS).exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock with the process, so a killed run leaves none behind."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"{self.path} is in use: another process is training it") from None
        try:
            yield
        finally:
            lock.release()

    def read_settings(self) -> Settings:
        path = self.path / SETTINGS
        saved = storage.read_json(path)
        try:
            return Settings.from_dict(saved)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged: {error}") from None

    def write_settings(self, settings: Settings) -> None:
        storage.write_json(self.path / SETTINGS, settings.to_dict())

    def _optimizer_path(self, step: int) -> Path:
        return self.path / f"optimizer-{step:08d}.safetensors"

    def save(self, trainer: Trainer, corpus: Corpus, totals: Totals) -> None:
        """Replace the checkpoint."""
        notes = {
            "fingerprints": corpus.fingerprints,
            "train_tokens": len(corpus.train),
            "totals": dataclasses.asdict(totals),
        }
        state, weights = dict(tree_flatten(trainer.optimizer.state)), runs.weights_of(trainer.model)
        if self.version > 1:
            state |= {LATEST + name: array for name, array in weights.items()}
        with self.saving(trainer.step):
            if (self.path / METRICS).exists():
                storage.sync(self.path / METRICS)
            storage.write_arrays(self._optimizer_path(trainer.step), state, notes)
            if self.version == 1:
                storage.write_arrays(self.path / runs.WEIGHTS, weights, {"step": trainer.step})
        self._keep_only(trainer.step)

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SaveError(
                f"could not save step {step} in {self.path}: {error.strerror or error}."
            ) from None

    def _saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"optimizer-(\d{8,})\.safetensors", path.name) for path in self.path.iterdir())
        return [int(name[1]) for name in names if name]

    def _keep_only(self, step: int) -> None:
        """Note the step on the disk, and delete what earlier and interrupted saves left."""
        self.saved_step = step
        others = [self._optimizer_path(other) for other in self._saved_steps() if other != step]
        for path in (*others, *self.path.glob(".*.safetensors.partial")):
            path.unlink()

    def read_checkpoint(self) -> Checkpoint:
        if self.version == 1:
            weights, header = read_trained(self.path)
            step = header["step"]
        elif saves := self._saved_steps():
            step = max(saves)
        else:
            raise UserError(
                f"{self.path} cannot be resumed: its optimizer-STEP.safetensors is missing. "
                "--init-from starts a new run from its weights."
            )
        path = self._optimizer_path(step)
        state, notes = storage.read_arrays(path)
        if self.version > 1:
            weights = {
                name.removeprefix(LATEST): state.pop(name) for name in [*state] if name.startswith(LATEST)
            }
        try:
            progress = notes["fingerprints"], notes["train_tokens"], Totals(**notes["totals"])
        except (KeyError, TypeError):
            raise UserError(f"{path} is damaged: its metadata is missing") from None
        self._keep_only(step)
        return Checkpoint(self.path, step, weights, state, *progress)


class ForeignWeights(UserError):
    """A run's weights were replaced with ones that `train` did not write, and must not overwrite."""


def read_trained(folder: Path) -> tuple[dict[str, mx.array], dict[str, Any]]:
    """A folder's weights, and their `step` and any `val_loss`."""
    weights, notes = storage.read_arrays(folder / runs.WEIGHTS)
    if "step" not in notes:
        raise ForeignWeights(
            f"{folder / runs.WEIGHTS} was not written by train, so it has no optimizer state. "
            "--init-from starts a new run from it."
        )
    return weights, notes
