"""How much to measure on each kind of device, and in what order."""

import dataclasses
import enum
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_triple.models.config import SIZES


class Rank(enum.IntEnum):
    """Cases run in this order, so that a run that is cut short has the most telling ones."""

    HEADLINE = enum.auto()
    TARGET = enum.auto()
    CHEAP = enum.auto()
    DETAIL = enum.auto()
    COMMANDS = enum.auto()
    GRID = enum.auto()


class Task(NamedTuple):
    rank: Rank
    label: str
    measure: Callable[[], dict[str, list[Any]]]  # gives what to add to each list of its section's result
    late: dict[str, list[Any]] | None = None  # what is added instead if the time is up


@dataclasses.dataclass(frozen=True)
class Settings:
    sizes: tuple[str, ...]
    lengths: tuple[int, ...]
    dtype: str
    repeats: int
    batch_tokens: int  # a batch has about this many tokens, within 1 to 64 sequences
    decode_batch: int
    case_seconds: float  # a model is skipped at a setting where it is expected to take longer
    minutes: float  # no case starts after this long
    kernel_lengths: tuple[int, ...]
    scaling_lengths: tuple[int, int]
    large_input_bytes: int
    command_repeats: int
    quick: bool = False
    deadline: float = math.inf  # on the monotonic clock

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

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
    minutes=90,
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
    minutes=4,
    kernel_lengths=(512, 4096),
    large_input_bytes=20_000_000,
)


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def choose(quick: bool, minutes: float | None = None) -> Settings:
    settings = GPU if on_gpu() else CPU
    settings = dataclasses.replace(settings, deadline=time.monotonic() + 60 * (minutes or settings.minutes))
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
