"""Whole models against the Transformers, at equal parameters, type and compilation."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlx_triple import UserError, profiling
from mlx_triple.models.config import ModelConfig, make_config
from mlx_triple.models.cost import match_parameters, parameters_of
from mlx_triple.models.memory import Workload, check_memory
from mlx_triple.profiling import tokens_in

from .settings import Settings, on_gpu, progress

BASELINE = "transformer-modern"
PAPER_ARCHS = ("transformer", "triple-hybrid", "gated-hybrid")
PAPER_LENGTHS = (64, 128, 256, 512)
CPU_TARGET_LENGTH = 2048


class Case(NamedTuple):
    group: str
    configs: tuple[ModelConfig, ...]  # the baseline comes first
    workload: Workload
    needed: bool = False  # a target rests on it, so it is skipped only for memory


def matched_pair(size: str, **overrides: Any) -> tuple[ModelConfig, ModelConfig]:
    """The baseline, with as many parameters as `triple`, and `triple`."""
    baseline, ours = (make_config(arch, size, **overrides) for arch in (BASELINE, "triple"))
    return match_parameters([profiling.with_fused_heads(baseline), ours])[0], ours


def paper_cases(settings: Settings) -> Iterator[Case]:
    configs = tuple(make_config(arch, state_dim=8) for arch in PAPER_ARCHS)
    for length in PAPER_LENGTHS[: 1 if settings.quick else None]:
        yield Case("paper", configs, Workload("forward", length, 8), needed=True)


def awkward_cases(settings: Settings) -> Iterator[Case]:
    """Shapes that nothing was tuned for: no size is a power of two, and one vocabulary is large."""
    shapes = {
        "d 120, 3 heads, S 24": ({"d_model": 120, "heads": 3, "state_dim": 24}, 3, 333),
        "vocabulary 6,400": ({"vocab_size": 6400}, 1, 1001),
    }
    for name, (overrides, batch, length) in shapes.items():
        for mode in profiling.MODES[: 1 if settings.quick else None]:
            workload = Workload(mode, 37 if settings.quick else length, batch, settings.dtype)
            yield Case(name, matched_pair("tiny", **overrides), workload, needed=True)


def grid_cases(settings: Settings) -> Iterator[Case]:
    for size in settings.sizes:
        pair = matched_pair(size)
        for length in settings.lengths:
            for mode in profiling.MODES:
                batch = settings.decode_batch if mode == "decode" else settings.batch_size(length)
                if on_gpu():
                    needed = size in ("small", "base")
                else:
                    needed = size in ("tiny", "small") and length == CPU_TARGET_LENGTH and mode != "decode"
                yield Case(size, pair, Workload(mode, length, batch, settings.dtype), needed)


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


def run(settings: Settings) -> dict[str, Any]:
    rows: list[dict[str, Any]] = []
    skipped: list[dict[str, Any]] = []
    forecast = Forecast(settings.repeats)
    deadline = math.inf

    def skip(case: Case, config: ModelConfig, reason: str) -> None:
        setting = dataclasses.asdict(case.workload)
        skipped.append({"group": case.group, "arch": config.arch, **setting, "reason": reason})

    def fits(case: Case, config: ModelConfig) -> bool:
        expected = forecast.total(config, case.workload)
        if not case.needed and (expected > settings.case_seconds or time.monotonic() > deadline):
            skip(case, config, "time")
            return False
        try:
            check_memory(config, case.workload)
        except UserError:
            skip(case, config, "memory")
            return False
        return True

    def measure(case: Case, configs: list[ModelConfig]) -> None:
        workload = case.workload
        progress(f"models: {case.group}, {workload.mode}, {workload.batch_size} x {workload.seq_len}")
        try:
            found = profiling.compare([(config, workload) for config in configs], settings.repeats)
        except UserError:
            # Attention needs the most memory, so the others get another try without it.
            skip(case, configs[0], "memory")
            if configs[1:]:
                measure(case, configs[1:])
            return
        for config, row in zip(configs, found, strict=True):
            ratio = row.ratio if configs[0] == case.configs[0] else None
            rows.append({"group": case.group, **dataclasses.asdict(row), "ratio": ratio})
            forecast.seen.append((config, workload, tokens_in(workload) / row.tokens_per_second))

    for cases in (paper_cases, awkward_cases, grid_cases):
        deadline = time.monotonic() + settings.grid_seconds
        for case in cases(settings):
            if configs := [config for config in case.configs if fits(case, config)]:
                measure(case, configs)
    return {"repeats": settings.repeats, "rows": rows, "skipped": skipped}
