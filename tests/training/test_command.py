"""`train` and `plot` as a user meets them."""

import json
import math
import shlex
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mlx_triple import ops, runs
from mlx_triple.training import loop
from mlx_triple.training.job import train
from tests.training.support import (
    TEXT,
    TINY,
    assert_close,
    assert_same_weights,
    flags,
    refusal,
    untimed_rows,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_plots")


def test_a_run_learns_and_reports_what_eval_measures(cli, tmp_path):
    Path("val.txt").write_text(" ".join(TEXT.read_text().split()[60::-1]))
    settings = flags(iters=40, val_data="val.txt", val_batches=2, warmup=0, schedule="linear")
    result = cli("train", "--out=run", *settings, "--json").json
    assert (result["step"], result["resumed_from"], result["tokens"]) == (40, 0, 40 * 4 * 8)
    assert result["parameters"] == weights("run").size
    assert result["backend"] in ("plain", "metal", "cuda") and result["tokens_per_second"] > 0
    assert max(result["train_loss"], result["val_loss"]) < 0.7 * math.log(259)
    scores = cli("eval", "run", "--data=val.txt", "--json").json
    assert (scores["loss"], scores["bits_per_byte"]) == pytest.approx(
        (result["val_loss"], result["val_bits_per_byte"]), rel=1e-5
    )
    assert untimed_rows(tmp_path / "run")[-1]["val_loss"] != result["val_loss"]


def test_without_data_or_folder_it_ends_with_a_sample_and_a_command_that_works(cli):
    results = [cli("train", *flags(data=None, iters=2, sample_every=2, sample_tokens=5)) for _ in range(2)]
    assert len(list(Path("runs").iterdir())) == 2
    assert all(word in results[0].err for word in ("bits/byte", "Sample at step 2:", "Sample:"))
    program, *args = shlex.split(results[0].err.splitlines()[-1])
    assert program == "mlx-triple"
    assert cli(*args, "--max-tokens=3").code == 0


def test_paths_with_spaces_accents_and_brackets(cli):
    Path("l'été [red] 1.txt").write_bytes(TEXT.read_bytes())
    result = cli(
        "train", "--out=-ça va $HOME [b]", *flags(data="l'été [red] 1.txt", iters=1, sample_tokens=0)
    )
    assert shlex.split(result.err.splitlines()[-1])[2] == "./-ça va $HOME [b]"
    assert cli("train", "--out=-ça va $HOME [b]", "--resume", "--iters=2", "--json").json["step"] == 2


def test_training_on_bytes_imports_neither_transformers_nor_mlx_lm(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "mlx_triple.cli", "train", "--out=run", "--json"]
    done = subprocess.run([*command, *flags(iters=1)], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "mlx.nn" in imported and not imported & {"transformers", "mlx_lm"}
    assert (tmp_path / "run" / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(cli, monkeypatch):
    from mlx_triple.cli.common import console

    monkeypatch.setattr(console, "is_interactive", True)
    monkeypatch.setattr(console, "_force_terminal", True)
    monkeypatch.setattr("mlx_triple.cli.train_progress.TrainingDisplay.validating", lambda *_: None)
    monkeypatch.setenv("TERM", "xterm")
    result = cli("train", *flags(iters=3), "--json")
    assert result.json["step"] == 3
    assert all(word in result.err for word in ("━", "step 3/3  loss", "tokens/s  0:00:00 left"))


def test_no_backend_is_named_that_a_fallback_then_contradicts(cli, monkeypatch):
    gradients = loop._gradients

    def fall_back(*args):
        monkeypatch.setattr(ops, "backend", lambda: "plain")
        return gradients(*args)

    monkeypatch.setattr(ops, "backend", lambda: "metal")
    monkeypatch.setattr(loop, "_gradients", fall_back)
    result = cli("train", *flags(iters=2), "--json")
    assert result.json["backend"] == "plain" and "plain backend" in result.err and "metal" not in result.err


def test_a_kill_by_the_gpu_watchdog_gets_advice_in_any_command(cli, finished, monkeypatch):
    def killed(*_):
        raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity (0000000e)")

    monkeypatch.setattr(loop, "_gradients", killed)
    assert "smaller --batch-size" in refusal(cli("train", "--out=run", *flags(iters=2)))
    monkeypatch.setattr(runs, "set_weights", killed)
    assert "held up the display" in refusal(cli("generate", finished))


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"data": "missing.txt"}, "missing.txt"),
        ({"data": "empty.txt"}, "empty.txt"),
        ({"heads": 3}, "divisible"),
        ({"arch": "lstm"}, "unknown architecture"),
        ({"iters": 0}, "iters"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"dtype": "float16"}, "dtype"),
        ({"seed": -1}, "seed"),
        ({"iters": 5, "epochs": 1}, "--iters and --epochs"),
        ({"arch": "transformer", "max_positions": 4}, "position table"),
        ({"tokenizer": "missing.model"}, "no tokenizer"),
        ({"init_from": "nowhere"}, "not a run"),
        ({"config": "missing.yaml"}, "missing.yaml"),
        ({"report_to": "diary"}, "report_to"),
        ({"arch": "transformer", "sample_prompt": "x" * 200}, "position table"),
        ({"arch": "triple-latent", "routing": "per-leaf"}, "keys and values"),
        ({"objective": "trie", "grad_accumulation_steps": 2}, "does not apply"),
        ({"batch_size": 10**10}, "Reduce --batch-size"),
        ({"seq_len": 10**9}, "--seq-len"),
        ({"d_model": 10**7}, "Reduce --d-model"),
        ({"layers": 10**12}, "memory"),
        ({"out": "empty.txt/run"}, "is a file"),
        ({"out": "."}, "not empty"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(cli, settings, cause):
    Path("empty.txt").touch()
    assert cause in refusal(cli("train", *flags(**settings)))
    assert [path.name for path in Path().iterdir()] == ["empty.txt"]


@pytest.mark.parametrize("args, cause", [([], "--resume needs --out"), (["--out=none"], "not a run")])
def test_resuming_nothing(cli, args, cause):
    assert cause in refusal(cli("train", "--resume", *args))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("length", [20, 31, 32, 33])
def test_a_text_about_as_long_as_the_context_trains(length):
    Path("short.txt").write_text(TEXT.read_text()[:length])
    summary = train("run", iters=2, **TINY | {"data": "short.txt", "seq_len": 32})
    assert math.isfinite(summary.val_loss)


def test_rows_of_300_lengths_are_traced_once(monkeypatch):
    Path("rows.jsonl").write_text("".join(json.dumps({"text": "a" * n}) + "\n" for n in range(1, 301)))
    traces, gradients = [], loop._gradients
    monkeypatch.setattr(loop, "_gradients", lambda *args: traces.append(1) or gradients(*args))
    settings = {"data": "rows.jsonl", "seq_len": 304, "batch_size": 1, "arch": "transformer"}
    summary = train("run", pack=False, iters=20, **TINY | settings)
    assert (summary.step, len(traces)) == (20, 1)
    assert runs.model_config("run").max_positions == 304


def test_epochs_count_passes_over_the_training_text():
    Path("text.txt").write_text("x" * 158)  # 20 windows with BOS and EOS
    settings = TINY | {"data": "text.txt", "val_data": TEXT}
    assert train("run", epochs=2, **settings).step == 10
    assert train("run", resume=True, epochs=3).step == 15


def test_starting_from_another_run(cli, finished):
    only_recipe = flags(arch=None, d_model=None, layers=None, heads=None, state_dim=None, learning_rate=1e-7)
    result = cli("train", "--out=tuned", "--init-from", finished, *only_recipe, "--iters=1", "--json").json
    assert (result["step"], result["resumed_from"]) == (1, 0)
    assert_close(weights("tuned"), weights(finished), 1e-6)
    assert "--d-model is 16, not 32" in refusal(cli("train", "--init-from", finished, "--d-model=32"))
    with_table = TEXT.parent / "checkpoints" / "format-1-gated-hybrid"
    assert "position table" in refusal(cli("train", "--init-from", with_table, "--seq-len=500"))


def test_the_seed_decides_the_run():
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train(name, iters=1, seed=seed, **TINY)
    assert_same_weights("a", "b")
    assert np.abs(weights("a") - weights("c")).max() > 0.05


def test_rows_reach_wandb_through_mlx_lm(monkeypatch):
    from mlx_lm.tuner import callbacks

    started, logged = {}, []
    wandb = SimpleNamespace(init=started.update, log=lambda row, step: logged.append((step, row)))
    wandb.__spec__ = ModuleSpec("wandb", None)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(callbacks, "wandb", wandb)
    summary = train("run", iters=2, steps_per_report=1, report_to="wandb", project_name="ferry", **TINY)
    assert (started["project"], started["config"]["recipe"]["iters"]) == ("ferry", 2)
    assert [step for step, _ in logged] == [1, 2, 2]
    assert (logged[1][1]["train_loss"], logged[2][1]["full_val_loss"]) == (
        summary.train_loss,
        summary.val_loss,
    )


def test_plot_compares_runs_and_draws_their_names_as_text(cli, finished, run):
    odd = run.rename("_a$\\b$")
    assert cli("plot", finished, odd, "--out=both.svg", "--x=tokens", "--log").code == 0
    drawn = Path("both.svg").read_text()
    assert "run, validation" in drawn and "_a$\\b$, train" in drawn
    assert "not a run" in refusal(cli("plot", "nowhere"))
    assert ".png" in refusal(cli("plot", finished, "--out=notes.txt"))
    assert "unknown x axis" in refusal(cli("plot", finished, "--x=days"))
