"""Tokens a second and peak memory of whole models, in forward, train and decode modes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import psutil

from . import ops
from .data.batches import Batch, Step
from .errors import UserError
from .models import build
from .models.config import ModelConfig, make_config
from .models.cost import count_parameters
from .models.triple import LanguageModel
from .support.plots import line_plot
from .support.timing import Contender, Job, evaluating, interleave
from .training.loop import DTYPES, Trainer
from .training.recipe import make_recipe

MODES = ("forward", "train", "decode")
DEFAULT_ARCHS = ("transformer-modern", "triple")
PREFILL_CHUNK = 512
DECODE_STEPS = 16  # decoded from the prefilled context before the cache is wound back to it
FUSED_HEAD_WIDTHS = (64, 80, 128)  # Metal's attention builds the T × T scores at other widths


@dataclasses.dataclass(frozen=True)
class Workload:
    """What each model of a comparison is asked to do. In decode mode `seq_len` is the prefilled context."""

    mode: str
    seq_len: int
    batch_size: int
    dtype: str = "float32"
    optimizer: str | None = None  # for train mode; None is the default model's

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise UserError(f"unknown mode {self.mode!r}; choose from {', '.join(MODES)}")
        if self.dtype not in DTYPES:
            raise UserError(f"unknown dtype {self.dtype!r}; choose from {', '.join(DTYPES)}")
        for name, value in (("sequence length", self.seq_len), ("batch size", self.batch_size)):
            if value < 1:
                raise UserError(f"the {name} must be 1 or more; got {value}")
        make_recipe("triple", optimizer=self.optimizer)

    @property
    def tokens(self) -> int:
        """Tokens in one unit of work."""
        return self.batch_size * (DECODE_STEPS if self.mode == "decode" else self.seq_len)


@dataclasses.dataclass(frozen=True)
class Measurement:
    arch: str
    mode: str
    seq_len: int
    batch_size: int
    dtype: str
    parameters: int
    tokens_per_second: float  # the median sample
    spread: float  # the slowest sample's time less the fastest's, over the median
    ratio: float  # to the first model of the comparison
    peak_memory_bytes: int  # weights included
    cache_bytes: int | None  # in decode mode
    backend: str


def profile(
    archs: Sequence[str] = DEFAULT_ARCHS,
    seq_lens: Sequence[int] | None = None,
    modes: Sequence[str] = ("forward",),
    *,
    size: str | None = None,
    batch_size: int | None = None,
    dtype: str = "float32",
    optimizer: str | None = None,
    repeats: int = 5,
    **overrides: Any,
) -> Iterator[Measurement]:
    """Compare the architectures in each mode and at each length. `overrides` are fields of `ModelConfig`.

    Everything is checked at the call, and measured as the result is iterated. The default lengths and batch
    size suit the device.
    """
    on_gpu = mx.default_device() == mx.gpu
    seq_lens = seq_lens or ((64, 512, 4096) if on_gpu else (64, 256, 1024))
    if batch_size is None:
        batch_size = 8 if on_gpu else 2
    if repeats < 1:
        raise UserError(f"repeats must be 1 or more; got {repeats}")
    configs = [make_config(arch, size, **overrides) for arch in dict.fromkeys(archs)]
    workloads = [
        Workload(mode, seq_len, batch_size, dtype, optimizer)
        for mode in dict.fromkeys(modes)
        for seq_len in dict.fromkeys(seq_lens)
    ]
    for workload in workloads:
        for config in configs:
            check_memory(config, workload)
    comparisons = ([(config, workload) for config in configs] for workload in workloads)
    return (row for entries in comparisons for row in compare(entries, repeats))


def compare(entries: Sequence[tuple[ModelConfig, Workload]], repeats: int = 5) -> list[Measurement]:
    """Time freshly initialised models in turns, on random tokens."""
    facts: list[dict[str, Any]] = [{"cache_bytes": None} for _ in entries]
    contenders = []
    try:
        for (config, workload), found in zip(entries, facts, strict=True):
            contenders.append(Contender(functools.partial(_build, config, workload, found)))
            found["backend"] = ops.backend()
        timings = interleave(contenders, repeats)
    except RuntimeError as error:
        if "alloc" not in str(error).lower():
            raise
        raise UserError(f"out of memory in {_describe(workload)}: {error}") from None
    finally:
        contenders.clear()
        mx.clear_cache()
    speeds = [workload.tokens / timing.median for (_, workload), timing in zip(entries, timings, strict=True)]
    return [
        Measurement(
            arch=config.arch,
            mode=workload.mode,
            seq_len=workload.seq_len,
            batch_size=workload.batch_size,
            dtype=workload.dtype,
            tokens_per_second=speed,
            spread=timing.spread,
            ratio=speed / speeds[0],
            peak_memory_bytes=timing.peak_memory_bytes,
            **found,
        )
        for (config, workload), timing, speed, found in zip(entries, timings, speeds, facts, strict=True)
    ]


def plot(path: str | Path, rows: Sequence[Measurement], title: str = "") -> None:
    """Tokens a second by length, with a line for each architecture and mode."""
    archs = list(dict.fromkeys(row.arch for row in rows))
    series: dict[str, tuple[list[int], list[float]]] = {}
    styles = {}
    for row in sorted(rows, key=lambda row: row.seq_len):
        label = f"{row.arch}, {row.mode}"
        lengths, speeds = series.setdefault(label, ([], []))
        lengths.append(row.seq_len)
        speeds.append(row.tokens_per_second)
        dashes = ("-", "--", ":")[MODES.index(row.mode)]
        styles[label] = {"color": f"C{archs.index(row.arch)}", "linestyle": dashes}
    labels = {"xlabel": "sequence length", "ylabel": "tokens/s", "title": title}
    ticks = sorted({row.seq_len for row in rows})
    line_plot(path, series, logx=True, logy=True, xticks=ticks, styles=styles, **labels)


def check_memory(config: ModelConfig, workload: Workload) -> None:
    """Refuse a workload that cannot fit. On a CPU the system would end the process without a word."""
    needed, limit = least_memory(config, workload), _memory_limit()
    if needed > limit:
        raise UserError(
            f"{config.arch} needs over {needed / 1e9:,.1f} GB for {_describe(workload)}, and "
            f"{limit / 1e9:,.1f} GB are available; lower the length, the batch size or the model's size"
        )


def least_memory(config: ModelConfig, workload: Workload) -> int:
    """A low estimate of the peak in bytes, from the largest arrays alone."""
    length, width = workload.seq_len, config.d_model
    at_once = min(length, PREFILL_CHUNK) if workload.mode == "decode" else length
    per_token = 2 * (width + config.ffn_width)
    fused = mx.default_device() == mx.gpu and (
        mx.cuda.is_available() or width // config.heads in FUSED_HEAD_WIDTHS
    )
    scores = config.heads * length if config.attends and not fused else 0
    weights = width * (config.vocab_size + 2 * config.layers * config.ffn_width)
    if workload.mode == "train":
        per_token, weights = (per_token + scores) * (config.layers + 1) + scores, 4 * weights
    else:
        per_token = max(per_token + 2 * scores, config.vocab_size * (workload.mode == "forward"))
    cached = 2 * config.layers * length * width if workload.mode == "decode" and config.attends else 0
    numbers = weights + workload.batch_size * (at_once * per_token + cached + length)
    return numbers * DTYPES[workload.dtype].size


def _memory_limit() -> int:
    if mx.default_device() == mx.gpu:
        device = mx.device_info()
        if size := device.get("total_memory") or device.get("memory_size"):
            return int(size)
    return int(psutil.virtual_memory().available)


def _describe(workload: Workload) -> str:
    return f"{workload.mode} mode at batch size {workload.batch_size:,} and length {workload.seq_len:,}"


def make_model(config: ModelConfig, workload: Workload) -> LanguageModel:
    """A model in evaluation mode, whose position table, if it has one, is long enough."""
    if config.max_positions is not None:
        needed = workload.seq_len + DECODE_STEPS * (workload.mode == "decode")
        config = dataclasses.replace(config, max_positions=max(needed, config.max_positions))
    model = build.make_model(config)
    model.set_dtype(DTYPES[workload.dtype])
    model.eval()
    mx.eval(model.parameters())
    return model


class RandomTokens:
    """A batch source that gives the same uniformly random batch at every step."""

    def __init__(self, vocab_size: int, workload: Workload) -> None:
        shape = (workload.batch_size, workload.seq_len + 1)
        tokens = np.random.default_rng(0).integers(vocab_size, size=shape, dtype=np.int32)
        self.batch = Batch(tokens[:, :-1], tokens[:, 1:], np.ones(tokens[:, 1:].shape, np.float32))

    def step(self, index: int) -> Step:
        return Step([self.batch], self.batch.weights.size)


def make_trainer(model: LanguageModel, workload: Workload) -> Trainer:
    """Every architecture gets the same recipe, so that the optimizer favours none."""
    recipe = make_recipe("triple", optimizer=workload.optimizer, iters=10**9)
    return Trainer(model, recipe, RandomTokens(model.config.vocab_size, workload), dtype=workload.dtype)


def _build(config: ModelConfig, workload: Workload, facts: dict[str, Any]) -> Job:
    model = make_model(config, workload)
    facts["parameters"] = count_parameters(model)
    if workload.mode == "train":
        trainer = make_trainer(model, workload)
        return lambda steps: list(trainer.run(trainer.step + steps))
    tokens = mx.array(RandomTokens(config.vocab_size, workload).batch.inputs)
    if workload.mode == "forward":
        return evaluating(mx.compile(model), tokens)

    cache = model.make_cache()
    for start in range(0, workload.seq_len, PREFILL_CHUNK):
        model.hidden(tokens[:, start : start + PREFILL_CHUNK], cache)
        mx.eval([part.state for part in cache])
    facts["cache_bytes"] = sum(part.nbytes for part in cache)
    return _decoding(model, cache, mx.array(tokens[:, -1:].tolist()))


def _decoding(model: LanguageModel, cache: list[Any], first: mx.array) -> Job:
    """Greedy decoding as mlx-lm runs it: the host builds each step while the device runs the one before."""
    # Recurrent state costs the same at any context, but the count of positions must not outrun its table.
    counters = [(part, part[:]) for part in cache if model.config.max_positions and not part.is_trimmable()]

    def job(count: int) -> None:
        for _ in range(count):
            token = first
            for _ in range(DECODE_STEPS):
                previous, token = token, model(token, cache).argmax(axis=-1)
                mx.async_eval(token)
                mx.eval(previous)
            mx.eval(token, [part.state for part in cache])
            for part in cache:
                if part.is_trimmable():
                    part.trim(DECODE_STEPS)
            for part, state in counters:
                part[:] = state

    return job
