"""The two names that mlx-lm imports through a run's `model_file`. Saved runs depend on this module's path."""

from transformers import AutoConfig, PreTrainedConfig

from .models.build import make_model as Model
from .models.config import ModelConfig as ModelArgs

__all__ = ["Model", "ModelArgs"]


class _TransformersConfig(PreTrainedConfig):
    model_type = "mlx_triple"  # not imported from `runs`, which an export would then have to carry


# mlx-lm loads the tokenizer next, and transformers warns of errors to come if it does not know the type.
AutoConfig.register(_TransformersConfig.model_type, _TransformersConfig, exist_ok=True)
