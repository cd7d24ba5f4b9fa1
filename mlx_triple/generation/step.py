"""A compiled decoding step for models whose cache never changes shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mlx.core as mx

if TYPE_CHECKING:
    from ..models.triple import LanguageModel

# A small model's step is hundreds of tiny operations, and compiling it halves its time. Building the fused
# kernels can take seconds the first time, so a short text is better off without.
COMPILE_AFTER = 1024

Slots = list[list[mx.array]]


class LongRunner:
    """Stands in for the model in mlx-lm's loop over one sequence, and compiles the step of a long one."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        # Keys and values grow, and a position table is checked in Python at every step.
        self._fixed_shapes = not model.config.attends and model.config.max_positions is None
        self._steps = 0
        self._compiled: Any = None

    def make_cache(self) -> list[Any]:
        return self._model.make_cache()

    def __call__(self, tokens: mx.array, cache: list[Any]) -> mx.array:
        self._steps = self._steps + 1 if tokens.shape[1] == 1 else 0
        if not self._fixed_shapes or self._steps <= COMPILE_AFTER:
            return self._model(tokens, cache)
        if self._compiled is None:
            self._compiled = _compile(self._model, cache)
        logits, slots = self._compiled(tokens, [part.cache for part in cache])
        _assign(cache, slots)
        return logits


def _compile(model: LanguageModel, cache: list[Any]) -> Any:
    def step(tokens: mx.array, slots: Slots) -> tuple[mx.array, Slots]:
        _assign(cache, slots)
        return model(tokens, cache), [part.cache for part in cache]

    return mx.compile(step)


def _assign(cache: list[Any], slots: Slots) -> None:
    for part, arrays in zip(cache, slots, strict=True):
        part.cache = list(arrays)
