"""One decoding step of a model, compiled wherever that pays."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx

if TYPE_CHECKING:
    from ..models.triple import LanguageModel
    from ..ops import PhraseIndex

# A small model's step is hundreds of tiny operations, and compiling it halves its time. On a CPU the first
# compilation runs a C++ compiler for some seconds, so a machine takes this many steps without it.
EAGER_STEPS = 256

Slots = list[list[mx.array]]


class Step:
    """Holds on to the weights as they are when it first compiles, so it must not outlive a change of them."""

    def __init__(self, model: LanguageModel, context: PhraseIndex | None = None) -> None:
        self._model, self._context = model, context
        self.mixes = model.config.phrase_lookup  # whether its logits are log-probabilities
        # Keys and values grow, and a position table is checked in Python at every step.
        self._fixed_shapes = model.config.takes_any_length
        self._waited = {False: 0, True: 0}  # for one row and for several, which need other kernels
        self._function: Any = None
        self.compiled = False  # whether the latest step was

    def __call__(
        self, tokens: mx.array, cache: list[Any], temp: mx.array, plain: bool, drawn: Sequence[int] = ()
    ) -> list[mx.array]:
        """After `tokens` (B, 1): the logits (B, V) for samplers at `temp`, and the model's own if `plain`.

        `drawn` counts the tokens that each row has sampled, and is 0 for a greedy one.
        """
        matches = self._model.search(tokens, cache, self._context)
        own = None
        if self.mixes and len(drawn):
            # A context's matches lie beyond the history.
            own = mx.array([[[min(count, self._model.config.history)]] for count in drawn])
        self.compiled = self._fixed_shapes and self._pays(len(tokens) > 1)
        if not self.compiled or any(part.empty() for part in self._layers(cache)):
            return self._predict(tokens, cache, matches, temp, plain, own)
        if self._function is None:
            self._function = self._compile()
        logits, slots = self._function(tokens, self._slots(cache), matches, temp, plain, own)
        self._assign(cache, slots)
        return logits

    def _predict(
        self, tokens: mx.array, cache: list[Any], matches: Any, temp: Any, plain: bool, drawn: mx.array | None
    ) -> list[Any]:
        prediction = self._model.predict(tokens, cache, matches)
        sampled = prediction if drawn is None else prediction.without_loops(matches, drawn)
        logits = [sampled.logits(temp), prediction.logits()] if plain else [sampled.logits(temp)]
        return [each.squeeze(1) for each in logits]

    def _compile(self) -> Any:
        cache = self._model.make_cache()
        # What a model works out once for a cache must exist by now, or every step would repeat it.
        mx.eval(self._model(mx.zeros((1, 1), mx.int32), cache))

        def step(tokens: mx.array, slots: Slots, *rest: Any) -> tuple[list[mx.array], Slots]:
            self._assign(cache, slots)
            return self._predict(tokens, cache, *rest), self._slots(cache)

        return mx.compile(step)

    def _layers(self, cache: list[Any]) -> list[Any]:
        """The lookup's history comes last, and belongs to the search."""
        return cache[:-1] if self.mixes else cache

    def _slots(self, cache: list[Any]) -> Slots:
        return [list(part.cache) for part in self._layers(cache)]

    def _assign(self, cache: list[Any], slots: Slots) -> None:
        for part, arrays in zip(self._layers(cache), slots, strict=True):
            part.cache = list(arrays)

    def _pays(self, batched: bool) -> bool:
        if mx.default_device() == mx.gpu:
            return True
        if self._waited[batched] <= EAGER_STEPS:
            self._waited[batched] = max(self._waited[batched] + 1, _count_step(self._model, batched, 1))
        return self._waited[batched] > EAGER_STEPS


def will_pause(model: LanguageModel, steps: int, batched: bool) -> bool:
    """Whether this machine's one wait for the C++ compiler falls within the next `steps`."""
    if mx.default_device() == mx.gpu or not model.config.takes_any_length:
        return False
    taken = _count_step(model, batched, 0)
    return taken <= EAGER_STEPS < taken + steps


def _count_step(model: LanguageModel, batched: bool, more: int) -> int:
    """How many such steps this machine has taken. The count lies beside MLX's kernels, and goes with them."""
    config = model.config
    kind = (config.arch, config.query, config.phrase_lookup, model.embed.weight.dtype, batched)
    version = mx.__version__  # type: ignore[attr-defined]
    folder = os.environ.get("MLX_CPU_CACHE_DIR") or Path(tempfile.gettempdir(), "mlx", version, "cpu")
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, f"mlx-triple-{zlib.crc32(repr(kind).encode()):08x}.steps").open("ab") as tally:
            return tally.tell() + (tally.write(b"." * more) if tally.tell() <= EAGER_STEPS else 0)
    except OSError:
        return 0
