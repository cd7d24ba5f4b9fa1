import json
import signal
import statistics
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import ARCHITECTURES, SIZES
from mlx_triple.measuring import compare as comparison
from mlx_triple.training import recorder
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import make_recipe

SHAPE = ["--d-model", 16, "--heads", 2, "--state-dim", 4, "--batch-size", 2, "--seq-len", 8, "--iters", 2]
SMALL = ["compare", "--data", "text.txt", "--out", "out", "--val-batches", 1, *SHAPE]


@pytest.fixture(autouse=True)
def _quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("".join(np.random.default_rng(0).choice(list("abcde \n"), 1500)))
    monkeypatch.setattr(recorder, "plot_runs", lambda *_: None)
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr(comparison, "plot", lambda *_: None)


@pytest.fixture
def steps(monkeypatch):
    """Each step that is trained, as (architecture, optimizer, step, inputs)."""
    seen, run = [], Trainer.run

    def spy(trainer):
        for result in run(trainer):
            (batch,) = trainer.source.step(result.step - 1)[0]
            seen.append(
                (trainer.model.config.arch, trainer.recipe.optimizer, result.step, batch.inputs.tolist())
            )
            yield result

    monkeypatch.setattr(Trainer, "run", spy)
    return seen


def test_three_architectures_get_equal_parameters_the_same_batches_and_one_optimizer(cli, steps):
    archs = ["transformer", "triple", "transformer-modern"]
    rows = cli(*SMALL, "--layers", 1, "--seeds", "3,4", *(f"--arch={arch}" for arch in archs), "--json").json
    assert [(row["arch"], row["tokens"]) for row in rows] == [(arch, 32) for arch in archs]
    counts = [row["parameters"] for row in rows]
    assert max(counts) <= 1.02 * min(counts)
    by_arch = [[step[1:] for step in steps if step[0] == arch] for arch in archs]
    assert by_arch[0] == by_arch[1] == by_arch[2]
    assert by_arch[0][:2] != by_arch[0][2:]
    for row in rows:
        losses = [cli("train", "--out", run, "--resume", "--json").json["val_loss"] for run in row["runs"]]
        assert (row["val_loss"], row["val_loss_sd"]) == (statistics.mean(losses), statistics.stdev(losses))
    assert all(0 < row["val_loss_with_context"] != row["val_loss"] for row in rows)
    assert json.loads(Path("out/results.json").read_text())["rows"] == rows
    assert Path("out/comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("size", SIZES)
def test_a_size_gives_every_architecture_the_same_batches_and_optimizer(size):
    recipes = [make_recipe(arch, size) for arch in ARCHITECTURES]
    assert len({(r.iters, r.batch_size, r.seq_len, r.optimizer, r.schedule) for r in recipes}) == 1


def test_each_setting_goes_on_with_its_best_rate(cli, no_plot):
    flags = [
        "--arch",
        "triple",
        "--vary",
        "layers=1,2",
        "--seeds",
        "0,1",
        "--learning-rates",
        "1e-5,1e15,0.02",
    ]
    rows = cli(*SMALL, *flags, "--json").json
    assert [(row["name"], row["learning_rate"]) for row in rows] == [
        (f"triple,layers={n}", 0.02) for n in (1, 2)
    ]
    assert all(
        row["sweep"][str(1e15)] is None and row["sweep"]["0.02"] < row["sweep"]["1e-05"] for row in rows
    )
    assert len(list(Path("out").glob("*seed=1"))) == 2


def test_a_stopped_comparison_continues_to_the_same_result(cli, monkeypatch, steps, no_plot):
    flags = [*SMALL, "--layers", 1, "--seeds", 5]
    whole = cli(*flags, "--out", "whole", "--json").json
    steps.clear()
    after_step = recorder.Recorder.after_step

    def stop_in_the_second_run(self, result):
        after_step(self, result)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(recorder.Recorder, "after_step", stop_in_the_second_run)
    stopped = cli(*flags)
    assert stopped.code == 130
    assert "compare --out=out --resume" in stopped.err
    resumed = cli("compare", "--out", "out", "--resume", "--json").json
    assert [row["val_loss"] for row in resumed] == pytest.approx([row["val_loss"] for row in whole], abs=1e-6)
    assert resumed[0]["val_loss_sd"] is None

    again = cli(*flags)
    assert [line.split()[0] for line in again.out.splitlines()] == ["model", "triple", "transformer-modern"]
    assert len(steps) == 4
    assert "another --iters" in cli(*flags, "--iters", 3).err
    assert cli("compare", "--out", "out", "--resume", "--seeds", "5,6", "--json").json[0]["seeds"] == [5, 6]
    assert len(steps) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "triple", "--arch", "tripel"], "unknown architecture"),
        (["--seeds", "1,99999999999"], "seed must be at most"),
        (["--learning-rates", "fast"], "takes numbers"),
        (["--learning-rates", "1e-3,-1"], "learning"),
        (["--learning-rates", "1e-3", "--learning-rate", "1e-3"], "leave out the other"),
        (["--vary", "layers"], "such as layers=2,4"),
        (["--vary", "layers="], "needs values"),
        (["--vary", "heads=1,2"], "no --heads beside it"),
        (["--vary", "layer=1,2"], "did you mean layers"),
        (["--vary", "layers=1,many"], "layers"),
        (["--vary", "layers=1,10000000000"], "GB"),
        (["--vary", "grad-accumulation-steps=1,2"], "same batches"),
        (["--vary", "layers=1,30"], "add --no-match"),
        (["--init-from", "."], "does not take it"),
        (["--data", "missing.txt"], "missing.txt"),
        (["--resume"], "no comparison to resume"),
        (["--out", "."], "not empty"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(cli, flags, message):
    result = cli(*SMALL, *flags)
    assert (result.code, result.out) == (1, "")
    assert message in result.err
    assert [path.name for path in Path().iterdir()] == ["text.txt"]
