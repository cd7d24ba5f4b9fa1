"""Train a fresh model on a synthetic recall task, and score it on samples that it has not seen."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.batches import Batch, Step
from ..data.recall_tasks import TASKS, Task
from ..errors import UserError
from ..evaluation import evaluate
from ..models.build import make_model
from ..models.config import PAPER_VARIANTS, ModelConfig, make_config
from ..models.memory import Workload, check_memory
from ..models.triple import LanguageModel
from ..support.fields import check_fields
from ..training.loop import Trainer
from ..training.recipe import Recipe
from ..training.settings import MAX_SEED

_TRAINING, _SCORING = 0, 1  # separate random streams
# Curriculum lengths are multiples of this, because each new length is compiled anew.
_LENGTH_STEP = 8
_CURRICULUM_START = 32
_SCORED_ANSWERS = 2048
_SCORED_TOKENS = 2**13  # in one batch


@dataclasses.dataclass(frozen=True)
class RecallConfig:
    """None means the task's own setting. The defaults are the paper's protocol."""

    task: str = "paper"
    iters: int = 200
    batch_size: int = 32
    seq_len: int | None = None
    pairs: int | None = None
    learning_rate: float | None = None
    warmup: int = 0
    curriculum_start: int | None = None  # None is 32
    curriculum_steps: int = 0  # the length rises from `curriculum_start` over this many steps
    eval_seq_len: int | None = None
    eval_pairs: int | None = None
    eval_samples: int | None = None  # None is enough for 2,048 answers

    def __post_init__(self) -> None:
        check_fields(self, may_be_zero=("warmup", "curriculum_steps"))
        if self.task not in TASKS:
            raise UserError(f"unknown task {self.task!r}; choose from {', '.join(TASKS)}")
        if self.curriculum_start and not self.curriculum_steps:
            raise UserError("--curriculum-start needs --curriculum-steps")
        task = TASKS[self.task]
        task.check(*self.trained, "--seq-len", "--pairs")
        task.check(*self.scored, "--eval-seq-len", "--eval-pairs")
        task.check(self.length_at(0), self.trained[1], "--curriculum-start", "--pairs")

    @property
    def trained(self) -> tuple[int, int]:
        """The length and the number of pairs in training."""
        task = TASKS[self.task]
        length = self.seq_len or task.seq_len
        # MQAR's usual pairs fill its usual length, so a shorter sequence holds fewer.
        fitting = max(1, length // 4) if self.task == "mqar" else task.pairs
        return length, self.pairs or min(task.pairs, fitting)

    @property
    def scored(self) -> tuple[int, int]:
        return self.eval_seq_len or self.trained[0], self.eval_pairs or self.trained[1]

    def length_at(self, step: int) -> int:
        full = self.trained[0]
        if step >= self.curriculum_steps:
            return full
        first = self.curriculum_start or _CURRICULUM_START
        gained = (full - first) * step // self.curriculum_steps
        return min(full, first + max(0, gained) // _LENGTH_STEP * _LENGTH_STEP)

    def recipe(self) -> Recipe:
        return Recipe(
            iters=self.iters,
            batch_size=self.batch_size,
            seq_len=self.trained[0],
            learning_rate=self.learning_rate or (3e-4 if self.task == "paper" else 3e-3),
            weight_decay=0.01,
            warmup=self.warmup,
        )

    def model_config(self, arch: str, size: str | None, overrides: Mapping[str, Any]) -> ModelConfig:
        """The architecture as it is for text, with the task's vocabulary."""
        if arch in PAPER_VARIANTS and self.scored[0] > self.trained[0]:
            raise UserError(
                f"{arch} has a position table, so it cannot be scored past the {self.trained[0]} positions "
                "that it trains on; triple and transformer-modern can"
            )
        sizes = {"vocab_size": TASKS[self.task].vocab_size, "max_positions": self.trained[0]}
        config = make_config(arch, size, **sizes, **overrides)
        if overrides.get("gate_bias") is not None and (not config.gate or config.query == "none"):
            raise UserError(f"{arch} has no retrieval gate for gate_bias to set")
        check_memory(config, Workload("train", self.trained[0], self.batch_size, optimizer="adamw"))
        check_memory(config, Workload("forward", self.scored[0], 1))
        return config


def make_batch(task: Task, entropy: list[int], rows: int, length: int, pairs: int) -> Batch:
    random = np.random.default_rng(entropy)
    samples = [task.sample(random, length, pairs) for _ in range(rows)]
    tokens, positions, targets = (np.array(part, np.int32) for part in zip(*samples, strict=True))
    return Batch(tokens, targets, np.ones(targets.shape, np.float32), positions)


@dataclasses.dataclass(frozen=True)
class RecallSource:
    """A `BatchSource` of fresh samples."""

    config: RecallConfig
    seed: int

    def step(self, index: int) -> Step:
        config = self.config
        shape = config.batch_size, config.length_at(index), config.trained[1]
        batch = make_batch(TASKS[config.task], [self.seed, _TRAINING, index], *shape)
        return Step([batch], batch.weights.size)


def start(config: RecallConfig, model_config: ModelConfig, seed: int) -> Trainer:
    """A trainer for a freshly initialised model."""
    if not 0 <= seed <= MAX_SEED:
        raise UserError(f"a seed must be from 0 to {MAX_SEED}, not {seed}")
    mx.random.seed(seed)
    return Trainer(make_model(model_config), config.recipe(), RecallSource(config, seed), seed=seed)


def accuracy(model: LanguageModel, config: RecallConfig, seed: int) -> float:
    """The share of right answers, each chosen from the whole vocabulary."""
    task, (length, pairs) = TASKS[config.task], config.scored
    answers = make_batch(task, [seed], 1, length, pairs).targets.size
    samples = config.eval_samples or math.ceil(_SCORED_ANSWERS / answers)
    rows = max(1, _SCORED_TOKENS // length)
    batches = (
        make_batch(task, [seed, _SCORING, first], min(rows, samples - first), length, pairs)
        for first in range(0, samples, rows)
    )
    return evaluate(model, batches).accuracy
