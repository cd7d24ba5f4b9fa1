"""What the phrase lookup costs: against the token lookup, on its worst input, and with large texts."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_triple import profiling
from mlx_triple.generation.step import EAGER_STEPS, Step
from mlx_triple.models.config import ModelConfig, make_config
from mlx_triple.models.memory import PREFILL_CHUNK, Workload
from mlx_triple.support.timing import Contender, Job, interleave

from . import commands
from .settings import Rank, Settings, Task

TRAINING = Workload("train", 64, 12)
# Rows take their lengths of history in turn, so one step is no fair sample.
STEPS = 4


class Aim(NamedTuple):
    name: str
    value: float
    at_most: bool = False
    unit: str = "×"


AIMS = {
    "token": Aim("Phrase lookup against the token lookup, training and decoding", 0.8),
    "repeated": Aim("Phrase lookup on one repeated byte against prose, training and decoding", 0.33),
    "context": Aim("`generate --context` on 10 MB, start to first token", 3, at_most=True, unit=" s"),
    "memory": Aim("Memory of `train` on a corpus ten times as large", 1.25, at_most=True),
}


def tasks(settings: Settings) -> Iterator[Task]:
    for size, mode in itertools.product(settings.sizes[:2], ("train", "decode")):
        yield Task(Rank.CHEAP, f"{size}, {mode}", functools.partial(_speed, settings, size, mode))
    yield Task(Rank.DETAIL, "large texts", functools.partial(_large_texts, settings))


def _row(aim: str, case: str, value: tuple[float, str], against: tuple[float, str]) -> dict[str, Any]:
    figure = value[0] / against[0] if AIMS[aim].unit == "×" else value[0]
    labels = {"value_label": value[1], "against_label": against[1]}
    return {"aim": aim, "case": case, "value": value[0], "against": against[0], "figure": figure, **labels}


def _speed(settings: Settings, size: str, mode: str) -> dict[str, list[Any]]:
    prose = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
    ours = make_config("triple", size, history=512 if settings.quick else None)
    token = make_config("triple", size, phrase_lookup=False, query="token")
    make, tokens = _decoding, profiling.DECODE_STEPS
    if mode == "train":
        make, tokens = _training, STEPS * TRAINING.batch_size * TRAINING.seq_len
    cases = ((ours, prose), (token, prose), (ours, np.full_like(prose, ord("a"))))
    timings = interleave(
        [Contender(functools.partial(make, *case)) for case in cases], 2 * settings.repeats - 1
    )
    usual, by_token, repeated = (tokens / timing.median for timing in timings)
    case = f"`{size}`, {mode}, tokens/s"
    rows = [
        _row("token", case, (usual, "with the phrase lookup"), (by_token, "with the token lookup")),
        _row("repeated", case, (repeated, "on one repeated byte"), (usual, "on prose")),
    ]
    return {"rows": rows}


def _training(config: ModelConfig, text: np.ndarray) -> Job:
    trainer = profiling.make_trainer(profiling.make_model(config, TRAINING), TRAINING, text)
    return lambda count: list(trainer.run(trainer.step + STEPS * count))


def _decoding(config: ModelConfig, text: np.ndarray) -> Job:
    """After a full history. An untrained model repeats itself, so the text replaces each token it chooses."""
    model = profiling.make_model(config, Workload("decode", 1, 1))
    cache, step = model.make_cache(), Step(model)
    length = config.history if config.phrase_lookup else PREFILL_CHUNK
    profiling.prefill(model, mx.array(text[None, :length]), cache)
    following = itertools.cycle(text[length:].tolist())

    def job(count: int) -> None:
        token = mx.array([[next(following)]])
        for _ in range(count * profiling.DECODE_STEPS):
            previous, token = token, 0 * profiling.greedy_step(step, token, cache) + next(following)
            mx.async_eval(token)
            mx.eval(previous)
        mx.eval(token)

    job(EAGER_STEPS // profiling.DECODE_STEPS)
    return job


def _large_texts(settings: Settings) -> dict[str, list[Any]]:
    size = 100_000 if settings.quick else 10_000_000
    train = "train --data {text} --iters 10 --final-val-batches 5 --out "
    generate = "generate {run} --prompt The --max-tokens 1"
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), []
        for length, first in ((size // 10, "{run}"), (size, "{out}")):
            commands.write_text(folder / "input.txt", length)
            commands.execute(train + first, folder)  # which tokenizes and compiles
            peaks.append(commands.execute(train + "{out}", folder).peak_bytes / 1e6)
        alone, reading = (
            commands.execute(generate + more, folder).seconds for more in ("", " --context {text}")
        )
    large = f"{size / 1e6:g} MB"
    rows = [
        _row(
            "context", "`generate`, seconds", (reading, f"with {large} of `--context`"), (alone, "with none")
        ),
        _row("memory", "`train`, peak MB", (peaks[1], f"on {large} of text"), (peaks[0], "on a tenth of it")),
    ]
    return {"rows": rows}
