"""The decoding loops, and a compiled step for models whose cache never changes shape."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, cast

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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed MLX's random state, which mlx-lm's samplers draw from, and put it back afterwards."""
    state: Any = mx.random.state
    high, low = state[0].tolist()
    mx.random.seed(seed)
    try:
        yield
    finally:
        mx.random.seed(high << 32 | low)


def draw_one(
    model: LanguageModel, ids: list[int], stop: int | None, options: dict[str, Any]
) -> Generator[tuple[int, int], None, None]:
    from mlx_lm.generate import generate_step, generation_stream, wired_limit

    # mlx-lm's annotations are narrower than what it takes and gives.
    steps: Any = generate_step(mx.array(ids), cast(Any, LongRunner(model)), **options)
    with wired_limit(model, [cast(Any, generation_stream)]), closing(steps):
        for token, _ in steps:
            yield 0, token
            if token == stop:
                return


def draw_many(
    model: LanguageModel, ids: list[int], stop: int | None, options: dict[str, Any], count: int
) -> Generator[tuple[int, int], None, None]:
    """Yield (sample, token). The prompt is read once, and every sample starts from a copy of its state."""
    from mlx_lm.generate import BatchGenerator, generate_step

    cache = model.make_cache()
    if shared := ids[:-1]:
        step = options["prefill_step_size"]
        list(generate_step(mx.array(shared), model, max_tokens=0, prompt_cache=cache, prefill_step_size=step))
    stop_tokens = None if stop is None else [[stop]]
    batch = BatchGenerator(model, stop_tokens=stop_tokens, prefill_batch_size=count, **options)
    with closing(batch):
        # Only the repetition penalty reads the earlier tokens.
        history = shared if options["logits_processors"] else []
        batch.insert(
            [ids[-1:]] * count, caches=[cache] * count, all_tokens=[history[:] for _ in range(count)]
        )
        while responses := batch.next_generated():
            yield from ((response.uid, response.token) for response in responses)
