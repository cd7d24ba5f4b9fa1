"""What a model holds at its peak, from arithmetic alone, and whether the device has room for it.

The estimate counts the large arrays only, so it errs on the low side and refuses nothing that would fit.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import psutil

from ..errors import UserError
from .build import mixer_file
from .config import ModelConfig
from .cost import forward_flops

# 128 MB of float32 logits: large enough to keep a GPU busy, small beside the activations.
MAX_LOGITS = 1 << 25
PREFILL_CHUNK = 512
STATE_INTERVAL = 64  # a scan keeps its state at least this often
METAL_HEAD_WIDTHS = (64, 72, 80, 96, 128, 192, 256)
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Workload:
    """What a model is asked to do: forward, train, or decode after a context of `seq_len` tokens."""

    mode: str
    seq_len: int
    batch_size: int
    dtype: str = "float32"
    optimizer: str | None = None  # None is the default model's
    checkpoint: bool = False  # each layer is recomputed in the backward pass
    micro_batches: int = 1

    def __str__(self) -> str:
        return f"{self.mode} mode at batch size {self.batch_size:,} and length {self.seq_len:,}"


def available_memory() -> int:
    """The bytes that the default device can hold. A Mac swaps past its recommended working set."""
    info = mx.device_info() if mx.default_device() == mx.gpu else {}
    if size := info.get("max_recommended_working_set_size") or info.get("total_memory"):
        return int(size)
    free = psutil.virtual_memory().available
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.is_file() else ""
    return min(free, int(limit)) if limit.isdecimal() else free


def unfused_attention(config: ModelConfig, dtype: str) -> str | None:
    """Why MLX would hold all the T × T scores of this model's attention. None if it would not."""
    width = config.d_model // config.heads
    if not config.attends:
        return None
    if mx.default_device() == mx.cpu:
        return "it fuses none on a CPU"
    if mx.cuda.is_available():
        fused = dtype != "float32" and width % 8 == 0 and width <= 128
        return None if fused else "CUDA needs bfloat16, and heads of width 8, 16, ... 128"
    needs = f"its heads have width {width}, and Metal needs {', '.join(map(str, METAL_HEAD_WIDTHS))}"
    return None if width in METAL_HEAD_WIDTHS else needs


def estimate(config: ModelConfig, work: Workload) -> tuple[int, int]:
    """Bytes at two peaks: of the weights and what goes with them, and of a pass over the batch."""
    # Each weight is one multiply-add a token, the tied embedding included.
    one, two = (forward_flops(replace(config, layers=n, phrase_lookup=False), 1) // 2 for n in (1, 2))
    parameters = one + (config.layers - 1) * (two - one) + (config.max_positions or 0) * config.d_model
    itemsize, width, heads = getattr(mx, work.dtype).size, config.d_model, config.heads

    time = min(work.seq_len, PREFILL_CHUNK) if work.mode == "decode" else work.seq_len
    values = work.batch_size * time * itemsize  # the bytes of one number for each token
    ffn = values * (width + 2 * config.ffn_width)
    if own := mixer_file(config):
        mixer = values * (own.cost(config)[1] if work.mode == "train" else width)
    elif config.attends:
        mixer = values * (4 * width + heads * work.seq_len * bool(unfused_attention(config, work.dtype)))
    else:
        state = config.state_dim * (config.state_dim if config.mixer == "dense" else 2 * config.slots)
        states = 4 * work.batch_size * (1 + time // STATE_INTERVAL) * state
        mixer = values * width + heads * (4 * values * config.state_dim + states)
    tokens = 4 * work.micro_batches * work.batch_size * work.seq_len
    # The lookup's matches, each a position, a length and a token, and its history of four bytes a token.
    lookup = 4 * work.batch_size * (3 * time * config.matches + config.history * (work.mode == "decode"))
    lookup *= config.phrase_lookup

    if work.mode != "train":
        last = values * config.vocab_size
        if work.mode == "decode":
            last = 2 * config.layers * work.batch_size * work.seq_len * width * itemsize * config.attends
        return parameters * itemsize, parameters * itemsize + tokens + lookup + max(mixer, ffn, last)
    # The float32 weights and their moments. An update holds them twice, beside the gradient.
    held = 4 * parameters * (3 if work.optimizer == "adamw" else 2)
    layer = mixer + ffn + values * (2 * width + config.ffn_width)
    layers = layer + config.layers * values * width if work.checkpoint else config.layers * layer
    logits = 2 * min(values * config.vocab_size, itemsize * MAX_LOGITS)
    return 2 * held + 4 * parameters, held + layers + logits + lookup + 4 * tokens


def check_memory(config: ModelConfig, work: Workload, advice: str = "the length or the batch size") -> None:
    """Refuse what cannot fit: on a CPU the system would end the process without a word.

    `advice` says what to reduce if the batch is to blame, and not the model.
    """
    (weights, batch), available = estimate(config, work), available_memory()
    if weights > available:
        advice = "--d-model, --layers or --state-dim"
        advice += ", or the length, which sizes the position table" if config.max_positions else ""
    if max(weights, batch) > available:
        raise UserError(
            f"{config.arch} needs at least {max(weights, batch) / 1e9:,.1f} GB of memory for {work}, "
            f"and {available / 1e9:,.1f} GB are available. Reduce {advice}."
        )
