"""The two names that mlx-lm imports through a run's `model_file`. Saved runs depend on this module's path."""

from .models.config import ModelConfig as ModelArgs
from .models.model import LanguageModel as Model

__all__ = ["Model", "ModelArgs"]
