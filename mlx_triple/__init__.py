"""Small recurrent language models on MLX, with fused Metal kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import UserError
from .models.config import ARCHITECTURES, SIZES, make_config
from .support import blas

if TYPE_CHECKING:
    from pathlib import Path

    from .data.tokenizer import Tokenizer
    from .models.triple import LanguageModel
    from .training.events import Summary

__all__ = ["ARCHITECTURES", "SIZES", "UserError", "build_model", "generate", "load", "train"]

# The functions below import late, so that --help needs no MLX.
blas.preload()


def build_model(arch: str = "triple", size: str | None = None, **overrides: Any) -> LanguageModel:
    """A freshly initialised model in evaluation mode. `overrides` are fields of `ModelConfig`."""
    from .models.build import make_model

    model = make_model(make_config(arch, size, **overrides))
    model.eval()
    return model


def load(run: str | Path) -> tuple[LanguageModel, Tokenizer]:
    """The model and tokenizer of a run folder. No code in the folder is executed."""
    from . import runs

    return runs.load(run)


def train(out: str | Path | None = None, **settings: Any) -> Summary:
    """Do what `mlx-triple train` does. `settings` are its flags, spelled with underscores."""
    from .training import job

    return job.train(out, **settings)


def generate(model: LanguageModel, tokenizer: Tokenizer, prompt: str = "", **options: Any) -> str:
    """The continuation of `prompt`. `options` are the sampling flags of `mlx-triple generate`."""
    from . import generation

    return generation.generate(model, tokenizer, prompt, **options)
