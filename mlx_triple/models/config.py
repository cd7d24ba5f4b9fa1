"""One configuration for every model, and the named architectures and sizes that fill it in."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

from ..errors import UserError
from ..support.fields import check_fields

CONV_TAPS = 5
MAX_HISTORY = 1 << 20
MAX_MATCHES = 256


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Defaults are the paper's `triple-latent` on bytes. docs/models.md explains each value."""

    arch: str
    vocab_size: int = 259
    d_model: int = 64
    layers: int = 3
    heads: int = 4
    state_dim: int = 16
    max_positions: int | None = 128  # rows of the position table; None is no table, and any length
    dropout: float = 0.1

    mixer: str = "dense"  # one of MIXERS
    slots: int = 8
    spread_gates: bool = False  # the heads start with memories of different lengths
    norm: Literal["layer", "rms"] = "layer"
    ffn: Literal["gelu", "swiglu"] = "gelu"
    ffn_ratio: float = 4.0
    ffn_multiple: int = 8  # of the width, unless the ratio is whole
    conv: bool = False  # one full convolution before the first layer
    layer_conv: int = 0  # taps of a depthwise convolution before each FFN
    side_layer: bool = False  # a triple layer on the final hidden state, which adds to the logits

    phrase_lookup: bool = False
    history: int = 65_536  # tokens that the phrase lookup reads back
    matches: int = 24  # that it weighs
    given_trust: bool = True  # in a phrase as unlikely as random tokens; off if prompts are not scored

    query: Literal["none", "parallel", "serial", "previous", "token"] = "none"
    retrieval_layers: Literal["all", "last"] = "all"
    fusion: Literal["sum", "concat", "logits"] = "logits"
    gate: bool = False
    gate_bias: float = 0.0
    top_k: int = 4
    key_dim: int = 64
    matched_start: bool = False  # Wq starts equal to Wk
    learned_temperature: bool = False
    identity_start: bool = False  # Wv starts as the identity

    def __post_init__(self) -> None:
        check_fields(self, may_be_zero=("dropout", "layer_conv"), signed=("gate_bias",))
        if self.mixer not in MIXERS:
            raise UserError(f"unknown mixer {self.mixer!r}; choose from {', '.join(MIXERS)}")
        if self.dropout >= 1:
            raise UserError(f"dropout must be below 1, not {self.dropout}")
        if self.d_model % self.heads:
            raise UserError(f"the width (d_model {self.d_model}) is not divisible by {self.heads} heads")
        if self.mixer == "rotary" and self.d_model // self.heads % 2:
            raise UserError(f"rotary positions need an even head width, not {self.d_model // self.heads}")
        if self.history > MAX_HISTORY:
            raise UserError(f"history must be at most {MAX_HISTORY:,} tokens; --context reads longer texts")
        if not 2 <= self.matches <= MAX_MATCHES:
            raise UserError(f"matches must be from 2 to {MAX_MATCHES}, not {self.matches}")
        if self.query == "token" and (self.fusion, self.gate) != ("logits", True):
            raise UserError("the token query needs logit fusion and the gate")

    @property
    def ffn_width(self) -> int:
        width = self.ffn_ratio * self.d_model
        return (
            int(width)
            if self.ffn_ratio % 1 == 0
            else self.ffn_multiple * max(1, round(width / self.ffn_multiple))
        )

    @property
    def takes_any_length(self) -> bool:
        """Whether its cache has a fixed size, and nothing in it depends on the trained length."""
        return not self.attends and self.max_positions is None

    @property
    def attends(self) -> bool:
        return self.mixer in ("attention", "rotary")

    @property
    def has_keys_and_values(self) -> bool:
        return self.attends or self.query != "none"

    def retrieves_in(self, layer: int) -> bool:
        """Whether the layer has its own lookup. The token query has one, after the last layer."""
        in_layers = self.query not in ("none", "token")
        return in_layers and (self.retrieval_layers == "all" or layer == self.layers - 1)

    def check_length(self, length: int) -> None:
        if self.max_positions is not None and length > self.max_positions:
            raise UserError(
                f"{length} tokens run past this {self.arch} model's position table of {self.max_positions}; "
                "use fewer, or an architecture without a table (triple, transformer-modern)"
            )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ModelConfig:
        """Reads a run's config.json, which also holds keys of mlx-lm's."""
        return cls(**{name: value for name, value in values.items() if name in _FIELDS})


_FIELDS = {field.name for field in dataclasses.fields(ModelConfig)}

_SWIGLU: dict[str, Any] = {"mixer": "attention", "ffn": "swiglu"}
_ASSOC: dict[str, Any] = {"conv": True, "query": "parallel"}
PAPER_VARIANTS: dict[str, dict[str, Any]] = {
    "transformer": {"mixer": "attention"},
    "transformer-swiglu": _SWIGLU,
    "transformer-plus-triple": {**_SWIGLU, "side_layer": True},
    "triple-latent": {},
    "triple-slot": {"mixer": "slot"},
    "triple-hybrid": {"conv": True},
    "triple-slot-hybrid": {"mixer": "slot", "conv": True},
    "gated-hybrid": {"conv": True, "query": "previous", "retrieval_layers": "last", "gate": True, "top_k": 8},
    "assoc-sum": {**_ASSOC, "fusion": "sum"},
    "assoc-concat": {**_ASSOC, "fusion": "concat"},
    "assoc-logits": _ASSOC,
    "assoc-serial-sum": {**_ASSOC, "query": "serial", "fusion": "sum"},
    "assoc-prev-logits": {**_ASSOC, "query": "previous"},
    "assoc-last-logits": {**_ASSOC, "retrieval_layers": "last"},
}

_MODERN: dict[str, Any] = {"max_positions": None, "dropout": 0.0, "norm": "rms", "ffn": "swiglu"}
_TRIPLE: dict[str, Any] = {
    **_MODERN,
    "ffn_ratio": 3.0,
    "layer_conv": 3,
    "spread_gates": True,
    "phrase_lookup": True,
    # These shape the token lookup, which query="token" adds.
    "gate": True,
    "matched_start": True,
    "learned_temperature": True,
    "identity_start": True,
}
# A mixer that build.py does not list is the name of its file beside this one, as gated_delta is.
_VARIANTS: dict[str, dict[str, Any]] = {
    "triple": _TRIPLE,
    "gated-delta": {**_TRIPLE, "mixer": "gated_delta"},
    "transformer-modern": {**_MODERN, "mixer": "rotary", "ffn_ratio": 8 / 3},
    **PAPER_VARIANTS,
}
ARCHITECTURES = tuple(_VARIANTS)
MIXERS = tuple(dict.fromkeys(variant.get("mixer", "dense") for variant in _VARIANTS.values()))

_SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"d_model": 64, "layers": 3, "heads": 4, "state_dim": 16},
    "small": {"d_model": 128, "layers": 4, "heads": 4, "state_dim": 16},
    "base": {"d_model": 384, "layers": 6, "heads": 6, "state_dim": 32},
    "large": {"d_model": 640, "layers": 10, "heads": 10, "state_dim": 32},
}
SIZES = tuple(_SHAPES)


def check_names(arch: str, size: str | None) -> None:
    if arch not in ARCHITECTURES:
        raise UserError(f"unknown architecture {arch!r}; choose from {', '.join(ARCHITECTURES)}")
    if size is not None and size not in SIZES:
        raise UserError(f"unknown size {size!r}; choose from {', '.join(SIZES)}")


def size_of(config: ModelConfig) -> str:
    """The size whose width is nearest to the model's."""
    return min(SIZES, key=lambda size: abs(math.log(_SHAPES[size]["d_model"] / config.d_model)))


def make_config(arch: str, size: str | None = None, **overrides: Any) -> ModelConfig:
    """The named architecture at the named size, `tiny` by default. An override of None is ignored.

    `max_positions` sizes a position table, and does not give one to an architecture that has none.
    """
    check_names(arch, size)
    if unknown := sorted(overrides.keys() - _FIELDS):
        raise UserError(f"unknown model setting {unknown[0]!r}; choose from {', '.join(sorted(_FIELDS))}")
    given = {name: value for name, value in overrides.items() if value is not None}
    if arch not in PAPER_VARIANTS:
        given.pop("max_positions", None)
    return ModelConfig(arch, **{**_SHAPES[size or "tiny"], **_VARIANTS[arch], **given})
