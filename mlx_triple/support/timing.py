"""Time several jobs fairly: warmed up, in turns, and each with its own peak memory."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

# A sample repeats a quick job until it lasts this long, which drowns the timer's and the scheduler's noise.
SAMPLE_SECONDS = 0.05

# Does its work the given number of times, and returns once the results are evaluated.
Job = Callable[[int], object]


class Timing(NamedTuple):
    median: float  # seconds for one unit of the job's work
    spread: float  # the slowest sample less the fastest, over the median
    peak_memory_bytes: int


class Contender:
    """A job that has been built and has run once, so that tracing and compiling are behind it."""

    def __init__(self, build: Callable[[], Job]) -> None:
        gc.collect()
        before = _active_memory()
        self.job = build()
        self.job(1)
        gc.collect()
        self._held = max(0, _active_memory() - before)
        self._peak = 0
        self._count = 0
        self._samples: list[float] = []

    def sample(self) -> None:
        if not self._count:
            seconds = self._run(1)
            self._count = math.ceil(SAMPLE_SECONDS / max(seconds, 1e-6)) or 1
            if self._count == 1:
                self._samples.append(seconds)
                return
        self._samples.append(self._run(self._count) / self._count)

    def timing(self) -> Timing:
        median = statistics.median(self._samples)
        return Timing(median, (max(self._samples) - min(self._samples)) / median, self._peak)

    def _run(self, count: int) -> float:
        others = _active_memory() - self._held
        mx.reset_peak_memory()
        started = time.perf_counter()
        self.job(count)
        mx.synchronize()
        seconds = time.perf_counter() - started
        self._peak = max(self._peak, self._held, mx.get_peak_memory() - others)
        return seconds


def interleave(contenders: list[Contender], repeats: int) -> list[Timing]:
    """Take `repeats` samples of each in turn, so that a drift in the machine's speed falls on all alike."""
    for turn in range(repeats):
        for contender in contenders[:: -1 if turn % 2 else 1]:
            contender.sample()
    return [contender.timing() for contender in contenders]


def evaluating(function: Callable[..., object], *arguments: object) -> Job:
    """The job of calling `function` and evaluating what it returns."""

    def job(count: int) -> None:
        for _ in range(count):
            mx.eval(function(*arguments))

    return job


def _active_memory() -> int:
    mx.synchronize()
    return mx.get_active_memory()
