"""Tokens a second and peak memory of whole models, in forward, train and decode modes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from . import ops
from .data.batches import BatchSource, WindowSource
from .data.histories import WithHistories
from .data.stream import TokenStream
from .errors import UserError
from .generation import step as decoding
from .models import build
from .models.config import ModelConfig, make_config
from .models.cost import match_parameters, parameters_of
from .models.memory import (
    METAL_HEAD_WIDTHS,
    PREFILL_CHUNK,
    Workload,
    available_memory,
    check_memory,
    estimate,
    unfused_attention,
)
from .models.triple import LanguageModel
from .support.plots import line_plot
from .support.timing import Contender, Job, evaluating, interleave
from .training.loop import DTYPES, Trainer
from .training.recipe import make_recipe

MODES = ("forward", "train", "decode")
DEFAULT_ARCHS = ("transformer-modern", "triple")
DECODE_STEPS = 16  # decoded from the prefilled context before the cache is wound back to it
HEADROOM = 3  # a default length is kept if memory holds this many times its estimate, which is a low one


@dataclasses.dataclass(frozen=True)
class Measurement:
    arch: str
    mode: str
    seq_len: int
    batch_size: int
    dtype: str
    parameters: int  # without the rows that lengthen a position table
    tokens_per_second: float  # the median sample
    spread: float  # the slowest sample's time less the fastest's, over the median
    ratio: float  # to the first model of the comparison
    peak_memory_bytes: int  # weights included
    cache_bytes: int | None  # in decode mode
    backend: str
    unfused_attention: str | None = None  # why MLX does not fuse the model's attention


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
    match: bool = True,
    **overrides: Any,
) -> Iterator[Measurement]:
    """Compare the architectures in each mode and at each length. `overrides` are fields of `ModelConfig`.

    With `match` they get equal parameters, and attention gets heads that MLX fuses. Everything is checked at
    the call, and measured as the result is iterated. The default lengths and batch size suit the device.
    """
    on_gpu = mx.default_device() == mx.gpu
    if batch_size is None:
        batch_size = 8 if on_gpu else 2
    for name, given, known in (("mode", modes, MODES), ("dtype", [dtype], DTYPES)):
        if unknown := [value for value in given if value not in known]:
            raise UserError(f"unknown {name} {unknown[0]!r}; choose from {', '.join(known)}")
    counts = {"repeats": repeats, "the batch size": batch_size, "a length": min(seq_lens or [1])}
    for name, count in counts.items():
        if count < 1:
            raise UserError(f"{name} must be 1 or more; got {count}")
    make_recipe("triple", optimizer=optimizer)

    configs = [make_config(arch, size, **overrides) for arch in dict.fromkeys(archs)]
    for config in configs:
        check_memory(config, Workload("forward", 1, 1, dtype))
    if match:
        configs = match_parameters(
            configs if overrides.get("heads") else list(map(with_fused_heads, configs))
        )
    lengths = seq_lens or ((64, 512, 4096) if on_gpu else (64, 256, 1024))
    workloads = [
        Workload(mode, seq_len, batch_size, dtype, optimizer)
        for mode in dict.fromkeys(modes)
        for seq_len in dict.fromkeys(lengths)
    ]
    if not seq_lens:
        room = available_memory() / HEADROOM
        workloads = [
            workload
            for workload in workloads
            if workload.seq_len == lengths[0] or all(max(estimate(c, workload)) < room for c in configs)
        ]
    for workload in workloads:
        for config in configs:
            check_memory(config, workload)
    comparisons = ([(config, workload) for config in configs] for workload in workloads)
    return (row for entries in comparisons for row in compare(entries, repeats))


def with_fused_heads(config: ModelConfig) -> ModelConfig:
    """Attention with the narrowest heads that Metal fuses, if any divide its width."""
    widths = [width for width in METAL_HEAD_WIDTHS if config.attends and config.d_model % width == 0]
    return dataclasses.replace(config, heads=config.d_model // widths[0]) if widths else config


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
        raise UserError(f"out of memory in {workload}: {error}") from None
    finally:
        contenders.clear()
        mx.clear_cache()
    speeds = [
        tokens_in(workload) / timing.median for (_, workload), timing in zip(entries, timings, strict=True)
    ]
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
            parameters=parameters_of(config),
            unfused_attention=unfused_attention(config, workload.dtype),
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
    labels: dict[str, Any] = {"xlabel": "sequence length", "ylabel": "tokens/s", "title": title}
    ticks = sorted({row.seq_len for row in rows})
    line_plot(path, series, logx=True, logy=True, xticks=ticks, styles=styles, **labels)


def tokens_in(workload: Workload) -> int:
    """Tokens in one unit of work."""
    return workload.batch_size * (DECODE_STEPS if workload.mode == "decode" else workload.seq_len)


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


def random_tokens(config: ModelConfig, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(config.vocab_size, size=shape, dtype=np.int32)


def make_trainer(model: LanguageModel, workload: Workload, text: np.ndarray | None = None) -> Trainer:
    """On windows of `text`, with the lookup's histories. One recipe serves all, so that it favours none."""
    config = model.config
    if text is None:
        text = random_tokens(config, 4 * config.history + workload.batch_size * (workload.seq_len + 1))
    stream = TokenStream.from_tokens(text, np.ones(config.vocab_size, np.int32))
    source: BatchSource = WindowSource(stream, workload.batch_size, workload.seq_len, 0)
    if config.phrase_lookup:
        source = WithHistories(source, stream, config.history, 0)
    recipe = make_recipe("triple", optimizer=workload.optimizer, iters=10**9)
    return Trainer(model, recipe, source, dtype=workload.dtype)


def _build(config: ModelConfig, workload: Workload, facts: dict[str, Any]) -> Job:
    model = make_model(config, workload)
    if workload.mode == "train":
        trainer = make_trainer(model, workload)
        return lambda steps: list(trainer.run(trainer.step + steps))
    tokens = mx.array(random_tokens(config, workload.batch_size, workload.seq_len))
    if workload.mode == "forward":
        return evaluating(forward_pass(model), tokens)

    cache = model.make_cache()
    prefill(model, tokens, cache)
    facts["cache_bytes"] = sum(part.nbytes for part in cache)
    return _decoding(model, cache, mx.array(tokens[:, -1:].tolist()))


def prefill(model: LanguageModel, tokens: mx.array, cache: list[Any]) -> None:
    for start in range(0, tokens.shape[1], PREFILL_CHUNK):
        model.read(tokens[:, start : start + PREFILL_CHUNK], cache)
        mx.eval([part.state for part in cache])


def forward_pass(model: LanguageModel) -> Callable[[mx.array], mx.array]:
    """From tokens to logits, compiled but for the lookup's search."""
    predict = mx.compile(lambda tokens, matches: model.predict(tokens, None, matches).logits())
    return lambda tokens: predict(tokens, model.search(tokens))


def greedy_step(step: decoding.Step, tokens: mx.array, cache: list[Any]) -> mx.array:
    (logits,) = step(tokens, cache, mx.array([[[1.0]]] * len(tokens)), False)
    return logits.argmax(axis=-1, keepdims=True).astype(mx.int32)


def _decoding(model: LanguageModel, cache: list[Any], first: mx.array) -> Job:
    """Greedy decoding by `generate`'s step: the host builds each while the device runs the one before."""
    step = decoding.Step(model)
    # Recurrent state costs the same at any context, but the count of positions must not outrun its table.
    counters = [(part, part[:]) for part in cache if model.config.max_positions and not part.is_trimmable()]

    def job(count: int) -> None:
        for _ in range(count):
            token = first
            for _ in range(DECODE_STEPS):
                previous, token = token, greedy_step(step, token, cache)
                mx.async_eval(token)
                mx.eval(previous)
            mx.eval(token, [part.state for part in cache])
            for part in cache:
                if part.is_trimmable():
                    part.trim(DECODE_STEPS)
            for part, state in counters:
                part[:] = state

    # A CPU compiles the step only once it has taken many, and no sample should straddle that.
    for _ in range(0 if model.config.attends else decoding.EAGER_STEPS // DECODE_STEPS):
        if not step.compiled:
            job(1)
    return job
