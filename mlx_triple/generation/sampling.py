"""How the next token is chosen: mlx-lm's settings, checked before any work starts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import UserError

if TYPE_CHECKING:
    from mlx_lm.sample_utils import LogitsProcessor, Sampler

_RANGES = {
    "temp": (0, math.inf),
    "top_p": (0, 1),
    "top_k": (0, math.inf),
    "min_p": (0, 1),
    "min_tokens_to_keep": (1, math.inf),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 0.5),
    "repetition_penalty": (0, math.inf),
    "repetition_context_size": (1, 2**31 - 1),
    "seed": (0, 2**64 - 1),
}

# Dividing log-probabilities by less than this can overflow, and the choice is greedy in all but name.
_COLDEST = 1e-4


@dataclass(frozen=True)
class Sampling:
    """The fields mean what they do in `mlx_lm.sample_utils`. A temperature of 0 is greedy."""

    temp: float = 0.8
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    min_tokens_to_keep: int = 1
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    repetition_penalty: float = 1.0
    repetition_context_size: int = 20
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (low <= value <= high and value != math.inf):
                span = f"{low} or more" if high == math.inf else f"from {low} to {high}"
                raise UserError(f"{name.replace('_', '-')} must be {span}; got {value}")

    @property
    def temperature(self) -> float:
        """The temperature that the sampler is given."""
        return self.temp if self.temp >= _COLDEST else 0.0

    def top_k_within(self, vocab_size: int) -> int:
        """A top-k that covers the vocabulary filters nothing, which mlx-lm spells 0."""
        return self.top_k if self.top_k < vocab_size else 0

    def sampler(self, vocab_size: int, never_excluded: list[int]) -> Sampler:
        """`never_excluded` are the ids that XTC sampling leaves alone."""
        from mlx_lm.sample_utils import make_sampler

        return make_sampler(
            self.temperature,
            self.top_p,
            self.min_p,
            min(self.min_tokens_to_keep, vocab_size),
            self.top_k_within(vocab_size),
            self.xtc_probability,
            self.xtc_threshold,
            never_excluded,
        )

    def logits_processors(self) -> list[LogitsProcessor]:
        from mlx_lm.sample_utils import make_logits_processors

        if self.repetition_penalty == 1:
            return []
        return make_logits_processors(None, self.repetition_penalty, self.repetition_context_size)
