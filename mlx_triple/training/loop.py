"""The one training loop. It knows nothing of folders, text or progress bars."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from ..data.batches import Batch, BatchSource
from ..errors import UserError
from ..models.triple import LanguageModel
from ..trie.routed_model import routed
from .loss import batch_loss, with_matches
from .optimizers import Optimizer, Tree
from .recipe import Recipe

DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16}


class DivergenceError(UserError):
    """Training met a number that is not finite."""

    def __init__(self, what: str, step: int, recipe: Recipe) -> None:
        super().__init__(
            f"training diverged: {what} is not finite at step {step}. "
            f"Try a learning rate below {recipe.learning_rate:g}."
        )


class StepResult(NamedTuple):
    step: int  # updates done, so the first result has 1
    loss: float  # sum(weights * nll) / weight, before the update
    tokens: int  # input positions, over all micro-batches and processes
    seconds: float  # spent in the loop, not in the caller
    weight: float  # the step's total weight
    grad_norm: float  # before clipping


class _Update(NamedTuple):
    """A step whose arrays may not have been computed yet."""

    weights: list[mx.array]  # packed by the optimizer
    moments: Tree
    grad_norm: mx.array
    parameters: Tree  # views of `weights`
    loss: mx.array
    tokens: int
    weight: float
    micro_batches: int


class Trainer:
    """Trains `model`, any module from tokens (B, T) to logits, in place on the steps of `source`.

    Data, dropout and the learning rate are functions of the step number, so the weights,
    `optimizer.state` and `step` are the whole state: set them before `run` to resume.

    With a `group`, every process passes the same source and takes its share of each batch's rows.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        source: BatchSource,
        *,
        seed: int = 0,
        dtype: str = "float32",
        gradient_checkpointing: bool = False,
        group: mx.distributed.Group | None = None,
    ) -> None:
        if dtype not in DTYPES:
            raise UserError(f"dtype must be {' or '.join(DTYPES)}; got {dtype!r}")
        if gradient_checkpointing and not isinstance(model, LanguageModel):
            raise UserError(
                "gradient_checkpointing is for our models; wrap your layers in nn.utils.checkpoint"
            )
        if not tree_flatten(model.trainable_parameters()):
            raise UserError("the model has no trainable parameters")
        model.set_dtype(mx.float32)
        self.model: Any = model
        self.recipe, self.source = recipe, source
        tables = [f"{name}.weight" for name, part in model.named_modules() if isinstance(part, nn.Embedding)]
        self.optimizer = Optimizer(recipe, model.trainable_parameters(), tables)
        self.step = 0
        # Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise every search
        # faults its temporaries in afresh, which is a fifth of a small model's time.
        np.empty(31 << 20, np.uint8)
        self._seed, self._group = seed, group
        self._rank, self._ranks = (group.rank(), group.size()) if group else (0, 1)
        # Compiled apart, so that the model is traced once a batch shape however steps are made up.
        self._gradients = mx.compile(
            partial(_gradients, model, self.optimizer, DTYPES[dtype], gradient_checkpointing),
            inputs=mx.random.state,
            outputs=mx.random.state,
        )
        self._apply = mx.compile(partial(_apply, self.optimizer))

    def run(self, until: int | None = None) -> Iterator[StepResult]:
        """Train up to step `until` (by default the recipe's last), yielding after each update.

        At each yield the model holds that step's weights and is in the mode it came in. A step whose
        loss or gradient is not finite is not applied, and raises `DivergenceError`.
        """
        until = self.recipe.iters if until is None else until
        weights = self.optimizer.pack(self.model.trainable_parameters())
        mx.eval(weights, self.optimizer.moments)
        ahead = None
        while self.step < until:
            started = time.perf_counter()
            update = ahead or self._build(self.step, weights, self.optimizer.moments)
            mx.async_eval(update[:5])
            # The host fetches the next batch and builds its graph while the device works.
            look_ahead = update.micro_batches == 1 and self.step + 1 < until
            ahead = self._build(self.step + 1, *update[:2]) if look_ahead else None
            mx.eval(update[:5])

            loss, grad_norm = float(update.loss), float(update.grad_norm)
            if not math.isfinite(loss + grad_norm):
                what = "the gradient" if math.isfinite(loss) else "the loss"
                raise DivergenceError(what, self.step + 1, self.recipe)
            weights, self.optimizer.moments = update[:2]
            self.model.update(update.parameters)
            self.step += 1
            seconds = time.perf_counter() - started
            yield StepResult(self.step, loss, update.tokens, seconds, update.weight, grad_norm)

    def _build(self, index: int, weights: list[mx.array], moments: Tree) -> _Update:
        batches, weight = self.source.step(index)
        if weight == 0:
            return _Update(weights, moments, mx.zeros(()), {}, mx.zeros(()), 0, 0.0, 0)
        # Processes average their sums, hence the factor.
        scale = mx.array(self._ranks / weight, mx.float32)
        sums, tokens, count = None, 0, 0
        for count, batch in enumerate(batches, start=1):
            tokens += batch.inputs.size
            if self._rank >= len(batch.inputs):
                continue
            place = (index, count, self._rank)
            words = np.random.SeedSequence(self._seed, spawn_key=place).generate_state(4)
            # Our dropout takes a key, which a recomputed layer gets again. MLX's draws from the global state.
            with _seeded(*words[2:].tolist()):
                part = self._gradients(weights, self._own_rows(batch), scale, mx.array(words[:2]))
            if sums is None:
                sums = part
            else:
                # Finishing the earlier micro-batches first keeps one set of activations in memory.
                mx.eval(sums)
                sums = tree_map(mx.add, sums, part)
        if sums is None:
            sums = mx.zeros(()), mx.zeros(sum(vector.size for vector in weights))
        loss, gradient = nn.average_gradients(sums, self._group) if self._ranks > 1 else sums
        factor = mx.array(self.recipe.rate_factor(index), mx.float32)
        weights, moments, grad_norm, parameters = self._apply(weights, moments, gradient, factor)
        return _Update(weights, moments, grad_norm, parameters, loss, tokens, float(weight), count)

    def _own_rows(self, batch: Batch) -> dict[str, mx.array]:
        rows = slice(self._rank, None, self._ranks)
        arrays = {
            name: mx.array(array[:, rows] if name == "key_share" else array[rows])
            for name, array in batch._asdict().items()
            if array is not None and name != "starts"
        }
        return with_matches(self.model, arrays)


@contextmanager
def _seeded(high: int, low: int) -> Iterator[None]:
    state: Any = mx.random.state
    before = state[0].tolist()
    mx.random.seed(high << 32 | low)
    try:
        yield
    finally:
        mx.random.seed(before[0] << 32 | before[1])


def _gradients(
    model: Any,
    optimizer: Optimizer,
    dtype: mx.Dtype,
    checkpoint: bool,
    weights: list[mx.array],
    batch: dict[str, mx.array],
    scale: mx.array,
    key: mx.array,
) -> tuple[mx.array, mx.array]:
    """One micro-batch's part of the loss and of the flat gradient. The model is left as it was."""

    def loss(parameters: Tree) -> mx.array:
        model.update(parameters)
        return batch_loss(model, batch, scale, key, checkpoint)

    held, was_training = model.parameters(), model.training
    try:
        model.train()
        with routed(model, batch.get("key_share")):
            value, gradients = mx.value_and_grad(loss)(optimizer.unpack([w.astype(dtype) for w in weights]))
        return value, optimizer.flatten(gradients)
    finally:
        model.update(held)
        model.train(was_training)


def _apply(optimizer: Optimizer, *arguments: Any) -> tuple[list[mx.array], Tree, mx.array, Tree]:
    """What `Optimizer.update` gives, and the new weights as the model holds them."""
    weights, moments, norm = optimizer.update(*arguments)
    return weights, moments, norm, optimizer.unpack(weights)
