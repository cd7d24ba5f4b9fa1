"""The paper's protocols. `centred` swaps in the authors' convolution, which reads two future tokens."""

from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_triple import profiling
from mlx_triple.data.batches import WindowSource, eval_batches
from mlx_triple.evaluation import evaluate
from mlx_triple.measuring import recall
from mlx_triple.models.build import make_model
from mlx_triple.models.config import CONV_TAPS, ModelConfig, make_config
from mlx_triple.models.cost import count_parameters
from mlx_triple.models.paper import CausalConv
from mlx_triple.models.triple import LanguageModel
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import Recipe

from .. import corpora
from ..ledger import Result

MINIMIND_SHAPE = {"vocab_size": 6400, "max_positions": 96, "d_model": 96, "layers": 2, "state_dim": 24}
STABILISED = {"warmup": 50, "curriculum_steps": 150}
LEAK_STEPS = (80, 200, 400)
THROUGHPUT_LENGTHS = (64, 128, 256, 512)


class LeakingConv(CausalConv):
    """Reads positions t-2..t+2, and t+1 is the target. Nothing outside this benchmark can build it."""

    def window(self, x: mx.array, state: Any) -> mx.array:
        return mx.pad(x, [(0, 0), (CONV_TAPS // 2, CONV_TAPS // 2), (0, 0)])


def build(config: ModelConfig, seed: int, centred: bool) -> LanguageModel:
    mx.random.seed(seed)
    model = make_model(config)
    if centred:
        model.conv.__class__ = LeakingConv
    return model


def _byte_trainer(arch: str, seed: int, centred: bool, full: bool, shape: dict[str, Any]) -> Trainer:
    windows = WindowSource(corpora.wikitext(full).train, 16, 128, seed)
    return Trainer(build(make_config(arch, **shape), seed, centred), Recipe(), windows, seed=seed)


def _bits_after(trainer: Trainer, steps: int, full: bool) -> tuple[list[float], float]:
    """The training losses up to `steps`, and then the validation figure, all in bits a byte."""
    losses = [round(step.loss / np.log(2), 3) for step in trainer.run(steps)]
    batches = islice(eval_batches(corpora.wikitext(full).val, 16, 128), 128)
    return losses, evaluate(trainer.model, batches).loss / np.log(2)


def byte_lm(arch: str, seed: int, centred: bool, full: bool, **shape: Any) -> Result:
    trainer = _byte_trainer(arch, seed, centred, full, shape)
    return {"bits": _bits_after(trainer, 80, full)[1], "parameters": count_parameters(trainer.model)}


def leak(arch: str, centred: bool, full: bool) -> Result:
    """The loss curve of a longer run, and how far changing token 20 moves the logits around it."""
    trainer = _byte_trainer(arch, 7, centred, full, {})
    result: Result = {"curve": []}
    for steps in LEAK_STEPS:
        losses, result[f"bits_{steps}"] = _bits_after(trainer, steps, full)
        result["curve"] += losses
    tokens = np.tile(corpora.wikitext(full).val.read(0, 32)[0], (2, 1))
    tokens[1, 20] += 1
    trainer.model.eval()
    before, after = (np.array(trainer.model(mx.array(row[None])))[0] for row in tokens)
    return result | {f"moved_{place}": float(np.abs(after - before)[place].max()) for place in range(17, 21)}


def minimind_lm(arch: str, seed: int, centred: bool, full: bool) -> Result:
    split = corpora.minimind(full)
    model = build(make_config(arch, **MINIMIND_SHAPE), seed, centred)
    list(Trainer(model, Recipe(iters=120), WindowSource(split.train, 4, 96, seed), seed=seed).run())
    metrics = evaluate(model, islice(eval_batches(split.val, 4, 96), 32))
    return {"loss": metrics.loss, "accuracy": metrics.accuracy}


def paper_recall(
    arch: str, seed: int, centred: bool, iters: int, stable: bool = False, **shape: Any
) -> Result:
    config = recall.RecallConfig(iters=iters, **(STABILISED if stable else {}))
    model = build(
        config.model_config(arch, None, shape | ({"gate_bias": -2.0} if stable else {})), seed, centred
    )
    list(Trainer(model, config.recipe(), recall.RecallSource(config, seed), seed=seed).run())
    return {"accuracy": recall.accuracy(model, config, seed)}


def minimind_time(archs: str) -> Result:
    """Each model's time for a training step, over the first one's."""
    work = profiling.Workload("train", 96, 4, optimizer="adamw")
    rows = profiling.compare([(make_config(arch, **MINIMIND_SHAPE), work) for arch in archs.split(",")], 10)
    return {row.arch: 1 / row.ratio for row in rows}


def throughput(archs: str) -> Result:
    rows = profiling.profile(
        archs.split(","), THROUGHPUT_LENGTHS, batch_size=8, repeats=20, match=False, state_dim=8
    )
    return {f"{row.arch} {row.seq_len}": row.tokens_per_second for row in rows}
