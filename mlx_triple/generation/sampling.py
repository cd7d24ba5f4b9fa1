"""How the next token is chosen: mlx-lm's settings, checked before any work starts."""

from __future__ import annotations

import difflib
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from ..errors import UserError

_STRONGEST = 1_000_000
WIDEST_WINDOW = 2**31 - 1
_WINDOW = (Integral, 1, WIDEST_WINDOW)
_RANGES: dict[str, tuple[Any, float, float]] = {
    "temp": (Real, 0, math.inf),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, 0, math.inf),
    "min_p": (Real, 0, 1),
    "min_tokens_to_keep": (Integral, 1, math.inf),
    "xtc_probability": (Real, 0, 1),
    "xtc_threshold": (Real, 0, 0.5),
    "repetition_penalty": (Real, 0, _STRONGEST),
    "repetition_context_size": _WINDOW,
    "presence_penalty": (Real, -_STRONGEST, _STRONGEST),
    "presence_context_size": _WINDOW,
    "frequency_penalty": (Real, -_STRONGEST, _STRONGEST),
    "frequency_context_size": _WINDOW,
    "seed": (Integral, 0, 2**64 - 1),
}

# Dividing log-probabilities by less than this can overflow, and the choice is greedy in all but name.
_COLDEST = 1e-4
# Past this every token is as likely as any other, and more would overflow.
_HOTTEST = 1e6


@dataclass(frozen=True)
class Sampling:
    """The fields mean what they do in `mlx_lm.sample_utils`. A temperature of 0 is greedy.

    Without a context size, the presence and frequency penalties count the whole reply, as OpenAI's do.
    """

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
    presence_penalty: float = 0.0
    presence_context_size: int | None = None
    frequency_penalty: float = 0.0
    frequency_context_size: int | None = None
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if not (getattr(self, name) is None and getattr(Sampling, name) is None):
                _check(name.replace("_", "-"), getattr(self, name), *limits)
        for token, bias in (self.logit_bias or {}).items():
            _check("an id in logit-bias", token, Integral, 0, math.inf)
            _check("logit-bias", bias, Real, -_STRONGEST, _STRONGEST)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Sampling:
        """From a caller's keywords, which may be misspelt."""
        known = [field.name for field in fields(cls)]
        for name in settings:
            if name not in known:
                close = difflib.get_close_matches(name, [*known, "max_tokens"], 1, 0.5)
                raise UserError(
                    f"unknown setting {name!r}" + (f"; did you mean {close[0]}?" if close else "")
                )
        return cls(**settings)

    def check_vocabulary(self, size: int) -> None:
        if max(self.logit_bias or [0]) >= size:
            raise UserError(f"logit-bias takes ids from 0 to {size - 1}")

    @property
    def temperature(self) -> float:
        """The temperature that is applied."""
        return float(min(self.temp, _HOTTEST)) if self.temp >= _COLDEST else 0.0


def _check(name: str, value: Any, kind: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise UserError(f"{name} must be a {'whole ' * (kind is Integral)}number; got {value!r}")
    if not low <= value <= high or (kind is Real and value > sys.float_info.max):
        span = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} must be {span}; got {value}")
