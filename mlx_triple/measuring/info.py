"""What a run or a preset is and costs: shape, parameters, cache bytes and forward FLOPs."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_reduce

from .. import runs
from ..errors import UserError
from ..models.build import make_model
from ..models.config import ModelConfig, make_config
from ..models.cost import count_parameters, forward_flops
from ..models.triple import LanguageModel
from ..training.recipe import Recipe, make_recipe

# No weights are allocated, but each layer is built in Python, and MLX's shapes have 32 bits.
MAX_LAYERS, MAX_WIDTH = 1000, 1 << 24


def trained_length(run: str | Path) -> int:
    """The length that a run trained at, or a default that fits it if the folder does not say."""
    return runs.read_config(run).get("seq_len") or runs.model_config(run).max_positions or Recipe.seq_len


def describe_run(run: str | Path, seq_len: int | None = None) -> dict[str, Any]:
    """The figures of `describe` for a saved model, by default at the length that it trained at."""
    saved = runs.read_config(run)
    model = runs.load_model(run)
    figures = describe(model, trained_length(run) if seq_len is None else seq_len)
    return figures | {"quantization_bits": (saved.get("quantization") or {}).get("bits")}


def describe_preset(
    arch: str = "triple", size: str | None = None, seq_len: int | None = None, **overrides: Any
) -> dict[str, Any]:
    """The figures of the model that `train` makes from these settings. Its weights are never computed."""
    length = make_recipe(arch, size).seq_len if seq_len is None else seq_len
    config = make_config(arch, size, **{"max_positions": max(length, 1), **overrides})
    widest = max(
        config.vocab_size, config.d_model, config.heads * config.state_dim, config.max_positions or 0
    )
    if config.layers > MAX_LAYERS:
        raise UserError(f"info describes at most {MAX_LAYERS:,} layers, not {config.layers:,}")
    if widest > MAX_WIDTH:
        raise UserError(
            f"info describes a vocabulary, width, state or position table of at most {MAX_WIDTH:,}, "
            f"not {widest:,}"
        )
    model = make_model(config)
    model.eval()
    return describe(model, length)


def describe(model: LanguageModel, seq_len: int) -> dict[str, Any]:
    """The model's configuration and its costs for one sequence of `seq_len` tokens."""
    config: ModelConfig = model.config
    if seq_len < 1:
        raise UserError(f"seq-len must be 1 or more; got {seq_len}")
    config.check_length(seq_len)
    fixed, per_token = cache_bytes(model)
    flops = forward_flops(config, seq_len)
    return config.to_dict() | {
        # A quantized model packs its weights and adds scales, so the count is taken from a plain one.
        "parameters": count_parameters(make_model(config)),
        "weight_bytes": tree_reduce(lambda total, array: total + array.nbytes, model.parameters(), 0),
        "seq_len": seq_len,
        "cache_bytes": fixed + per_token * seq_len,
        "cache_bytes_fixed": fixed,
        "cache_bytes_per_token": per_token,
        "forward_flops": flops,
        "forward_flops_per_token": flops // seq_len,
    }


def cache_bytes(model: LanguageModel) -> tuple[int, int]:
    """The bytes of one sequence's decoding cache that are fixed, and those that each token adds.

    They are read from the shapes that one step leaves in a real cache. The step is never evaluated.
    """
    from mlx_lm.models.cache import KVCache

    cache = model.make_cache()
    model(mx.zeros((1, 1), mx.int32), cache)
    fixed = sum(part.nbytes for part in cache if not isinstance(part, KVCache))
    per_token = sum(part.nbytes // part.keys.shape[2] for part in cache if isinstance(part, KVCache))
    return fixed, per_token
