"""Launches and bytes moved by a forward pass, a training step and a decoded token, as on a GPU."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map

from mlx_triple import profiling
from mlx_triple.generation.step import Step
from mlx_triple.models.config import ModelConfig
from mlx_triple.models.memory import Workload
from mlx_triple.models.triple import LanguageModel

from .graph import Cost, Tracer
from .models import matched_pair
from .settings import Rank, Settings, Task

WORKLOADS = (
    ("small", Workload("forward", 512, 32)),
    ("small", Workload("train", 512, 32)),
    ("base", Workload("forward", 4096, 4)),
    ("base", Workload("train", 4096, 4)),
    ("base", Workload("decode", 8192, 32)),
)


class _Submitted(Exception):
    """Carries the arrays that the trainer was about to evaluate."""


def _training_step(model: LanguageModel, workload: Workload) -> Callable[[], Any]:
    def submit(*arrays: Any) -> None:
        raise _Submitted(*arrays)

    def build() -> Any:
        trainer = profiling.make_trainer(model, workload)
        try:
            with mock.patch.object(mx, "async_eval", submit):
                next(trainer.run())
        except _Submitted as step:
            return step.args
        raise RuntimeError("the trainer submitted no step")

    return build


def _decoded_token(model: LanguageModel, workload: Workload, tracer: Tracer) -> Callable[[], Any]:
    def build() -> Any:
        step, cache = Step(model), model.make_cache()
        # Two tokens give every cache its slots and make the tables that a cache keeps for good.
        with tracer.suspended():
            mx.eval(
                model(mx.zeros((workload.batch_size, 2), mx.int32), cache), [part.state for part in cache]
            )
        for part in cache:
            if part.is_trimmable():
                batch, heads, _, width = part.keys.shape
                full = mx.zeros((batch, heads, workload.seq_len + 1, width), part.keys.dtype)
                part.keys, part.values, part.offset = tracer.given(full), tracer.given(full), workload.seq_len
            else:
                part[:] = tree_map(tracer.given, part[:])
        with mock.patch.object(Step, "_pays", lambda *_: True):
            token = profiling.greedy_step(step, mx.array([[0]] * workload.batch_size), cache)
        return token, [part.state for part in cache]

    return build


def count(config: ModelConfig, workload: Workload, kernels: bool = True) -> Cost:
    model = profiling.make_model(config, workload)
    tokens = mx.array(profiling.random_tokens(config, workload.batch_size, workload.seq_len))
    tracer = Tracer()
    builders = {
        "forward": lambda: profiling.forward_pass(model)(tokens),
        "train": _training_step(model, workload),
        "decode": _decoded_token(model, workload, tracer),
    }
    with tracer.as_on_a_gpu(kernels):
        mode = workload.mode
        return tracer.count(builders[mode], compiled=mode != "decode" or not config.attends)


def tasks(settings: Settings) -> Iterator[Task]:
    for size, workload in WORKLOADS[: 1 if settings.quick else None]:
        yield Task(Rank.CHEAP, f"{size}, {workload}", functools.partial(_measure, size, workload))


def _measure(size: str, workload: Workload) -> dict[str, list[Any]]:
    baseline, ours = matched_pair(size)
    row = {"group": size, "mode": workload.mode, "batch": workload.batch_size, "seq_len": workload.seq_len}
    for name, config in (("kernel", ours), ("plain", ours), ("baseline", baseline)):
        cost = count(config, workload, kernels=name != "plain")
        row[name] = {part: dict(counts.most_common()) for part, counts in cost._asdict().items()}
    return {"rows": [row]}
