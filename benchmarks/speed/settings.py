"""How much to measure on each kind of device."""

import dataclasses
import sys

import mlx.core as mx

from mlx_triple.models.config import SIZES


@dataclasses.dataclass(frozen=True)
class Settings:
    sizes: tuple[str, ...]
    lengths: tuple[int, ...]
    dtype: str
    repeats: int
    batch_tokens: int  # a batch has about this many tokens, within 1 to 64 sequences
    decode_batch: int
    case_seconds: float  # a model is skipped at a setting where it is expected to take longer
    grid_seconds: float  # after this long, the rest of the grid of models is skipped
    kernel_lengths: tuple[int, ...]
    scaling_lengths: tuple[int, int]
    large_input_bytes: int
    command_repeats: int
    quick: bool = False

    def batch_size(self, length: int) -> int:
        return min(64, max(1, self.batch_tokens // length))


LENGTHS = (64, 512, 2048, 4096, 8192, 16384)

GPU = Settings(
    sizes=SIZES,
    lengths=LENGTHS,
    dtype="bfloat16",
    repeats=7,
    batch_tokens=16384,
    decode_batch=32,
    case_seconds=180,
    grid_seconds=3600,
    kernel_lengths=(512, 2048, 4096, 16384),
    scaling_lengths=(512, 8192),
    large_input_bytes=100_000_000,
    command_repeats=3,
)
CPU = dataclasses.replace(
    GPU,
    dtype="float32",
    repeats=3,
    batch_tokens=512,
    decode_batch=1,
    case_seconds=8,
    grid_seconds=150,
    kernel_lengths=(512, 4096),
    large_input_bytes=20_000_000,
)


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def choose(quick: bool) -> Settings:
    settings = GPU if on_gpu() else CPU
    if not quick:
        return settings
    return dataclasses.replace(
        settings,
        sizes=("tiny",),
        lengths=(64, 256),
        repeats=1,
        batch_tokens=256,
        kernel_lengths=(128,),
        scaling_lengths=(64, 256),
        large_input_bytes=500_000,
        command_repeats=1,
        quick=True,
    )


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
