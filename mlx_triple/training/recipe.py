"""How a model is trained: the budget, the optimizer and the schedule, with a default for each size."""

import dataclasses
import functools
import math
from typing import Any, Literal

from ..errors import UserError
from ..models.config import PAPER_VARIANTS, check_names
from ..support.fields import check_fields

DEFAULT_WARMUP_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Defaults are the paper's byte protocol, apart from its 80 steps."""

    iters: int = 500
    batch_size: int = 16
    seq_len: int = 128
    optimizer: Literal["adamw", "muon", "rmsprop"] = "adamw"
    learning_rate: float = 3e-4
    weight_decay: float = 0.05
    beta1: float = 0.9  # also Muon's momentum
    beta2: float = 0.999
    warmup: int | None = 0  # steps; None is 2% of `iters`
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    grad_clip: float = 1.0  # largest gradient norm; 0 is no clipping

    def __post_init__(self) -> None:
        check_fields(self, may_be_zero=("weight_decay", "beta1", "warmup", "grad_clip"))
        if max(self.beta1, self.beta2) >= 1:
            raise UserError(f"beta1 and beta2 must be below 1, not {self.beta1} and {self.beta2}")

    def rate_factor(self, step: int) -> float:
        """The share of `learning_rate` in update `step`, counted from 0. Decay ends just above zero."""
        warmup = round(DEFAULT_WARMUP_SHARE * self.iters) if self.warmup is None else self.warmup
        if step < warmup:
            return (step + 1) / warmup
        left = max(0.0, (self.iters - step) / max(1, self.iters - warmup))
        return {"constant": 1.0, "linear": left, "cosine": math.sin(left * math.pi / 2) ** 2}[self.schedule]


_FIELDS = {field.name for field in dataclasses.fields(Recipe)}

_muon = functools.partial(Recipe, optimizer="muon", schedule="linear", warmup=None, beta1=0.85, beta2=0.99)
_RECIPES = {
    "tiny": _muon(iters=2000, batch_size=12, seq_len=64, learning_rate=6e-3, weight_decay=0.2),
    "small": _muon(iters=2000, batch_size=12, seq_len=64, learning_rate=3.5e-3, weight_decay=0.5),
    "base": _muon(iters=5000, batch_size=32, seq_len=256, learning_rate=2e-3, weight_decay=0.2),
    "large": _muon(iters=20000, batch_size=32, seq_len=512, learning_rate=1e-3, weight_decay=0.1),
}
# Where tuning found other values for an architecture. docs/quality.md has the trials.
_OWN_RECIPES = {
    ("transformer-modern", "small"): dataclasses.replace(
        _RECIPES["small"], learning_rate=6e-3, weight_decay=0.2
    )
}


def make_recipe(arch: str, size: str | None = None, **overrides: Any) -> Recipe:
    """The size's recipe. Without a size, the paper's models get the paper's and the others `tiny`'s.

    An override of None is ignored.
    """
    check_names(arch, size)
    if unknown := sorted(overrides.keys() - _FIELDS):
        raise UserError(f"unknown training setting {unknown[0]!r}; choose from {', '.join(sorted(_FIELDS))}")
    sized = _OWN_RECIPES.get((arch, size or "tiny"), _RECIPES[size or "tiny"])
    recipe = Recipe() if size is None and arch in PAPER_VARIANTS else sized
    return dataclasses.replace(
        recipe, **{name: value for name, value in overrides.items() if value is not None}
    )
