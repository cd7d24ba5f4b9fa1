"""From a config to its model."""

from collections.abc import Callable

from .attention import Attention
from .config import ModelConfig
from .layers import Mixer
from .paper import PaperModel, SlotLayer
from .triple import LanguageModel, TripleLayer

MIXERS: dict[str, Callable[[ModelConfig], Mixer]] = {
    "dense": lambda config: TripleLayer(config.d_model, config.heads, config.state_dim, config.spread_gates),
    "slot": SlotLayer,
    "attention": Attention,
    "rotary": Attention,
}


def make_model(config: ModelConfig) -> LanguageModel:
    """A freshly initialised model. The values decide its class, since overrides can mix any parts."""
    extended = config.max_positions or config.conv or config.side_layer or config.query != "none"
    return (PaperModel if extended else LanguageModel)(config, MIXERS[config.mixer])
