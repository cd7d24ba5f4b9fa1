"""Refuse a shape that cannot fit, from arithmetic alone. The estimate errs on the low side."""

from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import psutil

from ..errors import UserError
from ..models.cost import forward_flops
from .loop import DTYPES
from .loss import MAX_LOGITS
from .settings import Settings

# Values that a layer keeps for the backward pass, for each token and unit of width.
LAYER_VALUES = 20
# A scan keeps its state at least this often.
STATE_INTERVAL = 64
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def device_memory() -> int:
    """The bytes that the default device has in all."""
    if mx.default_device() == mx.gpu:
        info = mx.device_info()
        if size := info.get("memory_size") or info.get("total_memory"):
            return int(size)
    total = psutil.virtual_memory().total
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(total, int(limit)) if limit.isdecimal() else total


def estimate(settings: Settings, processes: int = 1) -> tuple[int, int]:
    """Bytes that one process needs for the weights with their training state, and for a step's data."""
    model, recipe, options = settings.model, settings.recipe, settings.options
    # Each weight is one multiply-add a token, the tied embedding included.
    one, two = (forward_flops(replace(model, layers=layers), 1) // 2 for layers in (1, 2))
    parameters = one + (model.layers - 1) * (two - one) + (model.max_positions or 0) * model.d_model
    # The gradient, and the weights and moments of this step and the last.
    copies = 1 + 2 * (3 if recipe.optimizer == "adamw" else 2)

    rows, time, itemsize = -(-recipe.batch_size // processes), recipe.seq_len, DTYPES[options.dtype].size
    stream = rows * time * model.d_model * itemsize
    layer = LAYER_VALUES * stream
    if not model.attends:
        state = model.state_dim * (model.state_dim if model.mixer == "dense" else 2 * model.slots)
        layer += rows * model.heads * (1 + time // STATE_INTERVAL) * state * 4
    elif mx.default_device() == mx.cpu:
        # Only GPUs have attention that never holds its scores.
        layer += rows * model.heads * time * time * itemsize
    layers = layer + model.layers * stream if options.grad_checkpoint else model.layers * layer
    logits = 2 * itemsize * min(rows * time * model.vocab_size, MAX_LOGITS)
    batches = 16 * options.grad_accumulation_steps * recipe.batch_size * time
    return 4 * copies * parameters, layers + logits + batches


def check_memory(settings: Settings, processes: int = 1) -> None:
    (weights, step), available = estimate(settings, processes), device_memory()
    if weights + step <= available:
        return
    if weights > step:
        advice = "--d-model, --layers or --state-dim"
    else:
        advice = "--batch-size (--grad-accumulation-steps makes up for it) or --seq-len"
        advice += "" if settings.options.grad_checkpoint else ", or add --grad-checkpoint"
    raise UserError(
        f"this run needs at least {(weights + step) / 1e9:,.1f} GB of memory ({weights / 1e9:,.1f} for the "
        f"weights and optimizer, {step / 1e9:,.1f} for a step) and the device has {available / 1e9:,.1f} GB. "
        f"Reduce {advice}."
    )
