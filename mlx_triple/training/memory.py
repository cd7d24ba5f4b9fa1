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
    """The bytes that one process holds at its two peaks: in the update, and in the backward pass."""
    model, recipe, options = settings.model, settings.recipe, settings.options
    # Each weight is one multiply-add a token, the tied embedding included.
    one, two = (forward_flops(replace(model, layers=layers), 1) // 2 for layers in (1, 2))
    parameters = one + (model.layers - 1) * (two - one) + (model.max_positions or 0) * model.d_model
    # The weights and their moments. An update holds them twice, beside the gradient.
    held = 4 * parameters * (3 if recipe.optimizer == "adamw" else 2)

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
    return 2 * held + 4 * parameters, held + layers + logits + batches


def check_memory(settings: Settings, processes: int = 1) -> None:
    (update, backward), available = estimate(settings, processes), device_memory()
    if update > available:
        advice = "--d-model, --layers or --state-dim"
        advice += ", or --seq-len, which sizes the position table" if settings.model.max_positions else ""
    elif backward > available:
        advice = "--batch-size (--grad-accumulation-steps makes up for it) or --seq-len"
        advice += "" if settings.options.grad_checkpoint else ", or add --grad-checkpoint"
    else:
        return
    raise UserError(
        f"this run needs at least {max(update, backward) / 1e9:,.1f} GB of memory, and the device has "
        f"{available / 1e9:,.1f} GB. Reduce {advice}."
    )
