"""Whole models against the Transformers, at equal parameters, type and compilation."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_triple import UserError, profiling
from mlx_triple.models.config import ModelConfig, make_config
from mlx_triple.models.cost import match_parameters, parameters_of
from mlx_triple.models.gated_delta import FUSED_SIZE
from mlx_triple.models.memory import Workload, available_memory, estimate
from mlx_triple.profiling import tokens_in

from .settings import Rank, Settings, Task, on_gpu

BASELINE = "transformer-modern"
RIVAL = "gated-delta"
PAPER_ARCHS = ("transformer", "triple-hybrid", "gated-hybrid")
PAPER_LENGTHS = (64, 128, 256, 512)
CPU_TARGET_LENGTH = 2048
GPU_TARGETS = {512: 1, 4096: 2, 16384: 4}  # at each length, the ratio to the baseline
GPU_DECODE_LENGTH = 8192


class Case(NamedTuple):
    group: str
    configs: tuple[ModelConfig, ...]  # the baseline comes first
    workload: Workload
    rank: Rank


def matched_pair(size: str, **overrides: Any) -> tuple[ModelConfig, ModelConfig]:
    """The baseline, with as many parameters as `triple`, and `triple`."""
    baseline, ours = (make_config(arch, size, **overrides) for arch in (BASELINE, "triple"))
    return match_parameters([profiling.with_fused_heads(baseline), ours])[0], ours


def paper_cases(settings: Settings) -> Iterator[Case]:
    configs = tuple(make_config(arch, state_dim=8) for arch in PAPER_ARCHS)
    for length in PAPER_LENGTHS[: 1 if settings.quick else None]:
        yield Case("paper", configs, Workload("forward", length, 8), Rank.CHEAP)


def awkward_cases(settings: Settings) -> Iterator[Case]:
    """Shapes that nothing was tuned for: no size is a power of two, and one vocabulary is large."""
    shapes = {
        "width 120, 3 heads, state size 24": ({"d_model": 120, "heads": 3, "state_dim": 24}, 3, 333),
        "vocabulary 6,400": ({"vocab_size": 6400}, 1, 1001),
    }
    for name, (overrides, batch, length) in shapes.items():
        for mode in profiling.MODES[: 1 if settings.quick else None]:
            workload = Workload(mode, 37 if settings.quick else length, batch, settings.dtype)
            yield Case(name, matched_pair("tiny", **overrides), workload, Rank.DETAIL)


def rival_cases(settings: Settings) -> Iterator[Case]:
    """`triple` against the gated delta rule. Off Metal's kernels that is a loop, so lengths are short."""
    size, fused = settings.sizes[:2][-1], mx.metal.is_available()
    shape = {"heads": 1, "state_dim": FUSED_SIZE} if fused else {}
    pair = tuple(match_parameters([make_config(RIVAL, size, **shape), make_config("triple", size)]))
    for length in (64, 1024 if fused else 256)[: 1 if settings.quick else None]:
        for mode in profiling.MODES:
            batch = settings.decode_batch if mode == "decode" else settings.batch_size(length)
            yield Case(RIVAL, pair, Workload(mode, length, batch, settings.dtype), Rank.CHEAP)


def grid_cases(settings: Settings) -> Iterator[Case]:
    for size in settings.sizes:
        pair = matched_pair(size)
        for length in settings.lengths:
            for mode in profiling.MODES:
                batch = settings.decode_batch if mode == "decode" else settings.batch_size(length)
                workload = Workload(mode, length, batch, settings.dtype)
                yield Case(size, pair, workload, _rank(size, mode, length))


def _rank(size: str, mode: str, length: int) -> Rank:
    if not on_gpu():
        judged = size in ("tiny", "small") and length == CPU_TARGET_LENGTH and mode != "decode"
    elif mode == "decode":
        judged = (size, length) == ("base", GPU_DECODE_LENGTH)
    else:
        judged = size in ("small", "base") and length in GPU_TARGETS
    if judged:
        return Rank.HEADLINE if mode != "forward" else Rank.TARGET
    return Rank.DETAIL if size == "small" else Rank.GRID


class Forecast:
    """Expected run times, scaled up from the smaller cases that have been measured."""

    def __init__(self, repeats: int) -> None:
        self.repeats = repeats
        self.seen: list[tuple[ModelConfig, Workload, float]] = []

    def total(self, config: ModelConfig, workload: Workload) -> float:
        seconds = (self.repeats + 1) * self._once(config, workload)
        if workload.mode == "decode":
            seconds += self._once(config, dataclasses.replace(workload, mode="forward"))
        return seconds

    def _once(self, config: ModelConfig, workload: Workload) -> float:
        return min(
            (
                seconds
                * max(1, parameters_of(config) / parameters_of(earlier))
                * max(1, tokens_in(workload) / tokens_in(work))
                * max(1, workload.seq_len / work.seq_len if config.attends else 1)
                for earlier, work, seconds in self.seen
                if (earlier.arch, work.mode) == (config.arch, workload.mode)
            ),
            default=0,
        )


def tasks(settings: Settings) -> Iterator[Task]:
    forecast = Forecast(settings.repeats)
    for cases in (grid_cases, paper_cases, rival_cases, awkward_cases):
        for case in cases(settings):
            late = {"skipped": [_skipped(case, config, "time") for config in case.configs]}
            measure = functools.partial(_measure, case, settings, forecast)
            yield Task(case.rank, f"{case.group}, {case.workload}", measure, late)


def _skipped(case: Case, config: ModelConfig, reason: str) -> dict[str, Any]:
    return {"group": case.group, "arch": config.arch, **dataclasses.asdict(case.workload), "reason": reason}


def _measure(case: Case, settings: Settings, forecast: Forecast) -> dict[str, list[Any]]:
    workload, configs, skipped = case.workload, [], []
    allowed = min(settings.seconds_left(), settings.case_seconds if case.rank > Rank.CHEAP else math.inf)
    for config in case.configs:
        if forecast.total(config, workload) > allowed:
            skipped.append(_skipped(case, config, "time"))
        elif max(estimate(config, workload)) > available_memory():
            skipped.append(_skipped(case, config, "memory"))
        else:
            configs.append(config)
    found: list[profiling.Measurement] = []
    while configs and not found:
        try:
            found = profiling.compare([(config, workload) for config in configs], settings.repeats)
        except UserError:
            # Attention needs the most memory, so the others get another try without it.
            skipped.append(_skipped(case, configs.pop(0), "memory"))
    rows = []
    for config, row in zip(configs, found, strict=True):
        ratio = row.ratio if configs[0] == case.configs[0] else None
        rows.append({"group": case.group, **dataclasses.asdict(row), "ratio": ratio})
        forecast.seen.append((config, workload, tokens_in(workload) / row.tokens_per_second))
    return {"rows": rows, "skipped": skipped}
