"""From a config to its model."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from .attention import Attention
from .config import ModelConfig
from .layers import Mixer
from .paper import PaperModel, SlotLayer
from .triple import LanguageModel, TripleLayer

_BUILT_IN: dict[str, Callable[[ModelConfig], Mixer]] = {
    "dense": lambda config: TripleLayer(config.d_model, config.heads, config.state_dim, config.spread_gates),
    "slot": SlotLayer,
    "attention": Attention,
    "rotary": Attention,
}


def mixer_file(config: ModelConfig) -> ModuleType | None:
    """The module of a mixer that has its own, with a `Layer` and a `cost`."""
    return None if config.mixer in _BUILT_IN else import_module(f".{config.mixer}", __package__)


def make_model(config: ModelConfig) -> LanguageModel:
    """A freshly initialised model. The values decide its class, since overrides can mix any parts."""
    own = mixer_file(config)
    extended = config.max_positions or config.conv or config.side_layer or config.query != "none"
    return (PaperModel if extended else LanguageModel)(config, own.Layer if own else _BUILT_IN[config.mixer])
