"""Nothing is lost, and nothing is overwritten."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError, runs
from mlx_triple.training import process, recipe, recorder
from mlx_triple.training.events import Interrupted, Observer
from mlx_triple.training.folder import read_trained
from mlx_triple.training.job import train
from tests.training.support import (
    TEXT,
    TINY,
    AtStep,
    assert_same_weights,
    contents,
    flags,
    refusal,
    saved_step,
    stop_at,
    untimed_rows,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_the_run_resumes_exactly(number, finished, tmp_path):
    earlier = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(Interrupted) as stop:
            train("run", iters=6, steps_per_report=2, steps_per_eval=3, observer=stop_at(3, number), **TINY)
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, earlier)
    assert (stop.value.signal, stop.value.summary.step) == (number, 3)
    assert train("run", resume=True).resumed_from == 3
    assert_same_weights(tmp_path / "run", finished)
    for got, expected in zip(untimed_rows(tmp_path / "run"), untimed_rows(finished), strict=True):
        assert got == pytest.approx(expected, rel=1e-4)


def test_nohup_is_respected():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train("run", iters=3, observer=stop_at(1, signal.SIGHUP), **TINY).step == 3
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_the_command_saves_when_its_terminal_goes_and_locks_its_folder_until_then(cli, tmp_path):
    command = [
        sys.executable,
        "-m",
        "mlx_triple.cli",
        "train",
        "--out=run",
        *flags(iters=10**9, steps_per_eval=5),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert any("validation loss" in line for line in child.stderr)
            assert "another process" in refusal(cli("train", "--out=run", "--resume"))
            child.stderr.close()
            child.send_signal(signal.SIGTERM)
            assert child.wait(60) != 0
        finally:
            child.kill()
    assert saved_step(tmp_path / "run") >= 5


def test_the_command_says_how_to_continue(cli, monkeypatch):
    monkeypatch.setattr(recorder.Recorder, "report", lambda _: signal.raise_signal(signal.SIGTERM))
    result = cli("train", "--out=my run", *flags(iters=5), "--json")
    assert (result.code, json.loads(result.out)["step"]) == (143, 1)
    assert "mlx-triple train --out 'my run' --resume" in result.err


def test_a_failing_observer_costs_no_steps(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train("run", iters=6, observer=AtStep(4, lambda: 1 / 0), **TINY)
    assert saved_step(tmp_path / "run") == 4


def test_time_alone_causes_a_save(tmp_path):
    seen = []
    train(
        "run",
        iters=4,
        save_minutes=1e-9,
        observer=AtStep(2, lambda: seen.append(saved_step(tmp_path / "run"))),
        **TINY,
    )
    assert seen == [2]


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "adamw", "arch": "gated-hybrid"}, {"objective": "trie", "optimizer": "rmsprop"}],
)
def test_other_optimizers_and_objectives_resume_exactly(settings, tmp_path):
    train("unbroken", iters=4, **TINY | settings)
    with pytest.raises(Interrupted):
        train("broken", iters=4, observer=stop_at(2), **TINY | settings)
    train("broken", resume=True)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_extending_at_a_constant_rate_equals_a_longer_run(cli, run, tmp_path):
    train("longer", iters=9, **TINY)
    result = cli("train", "--out", run, "--resume", "--iters", 9, "--json").json
    assert (result["resumed_from"], result["step"]) == (6, 9)
    assert_same_weights(run, tmp_path / "longer")
    assert [row["step"] for row in untimed_rows(run)] == [2, 3, 4, 6, 8, 9]


def test_resuming_a_finished_run_reports_it_and_changes_nothing(cli, run):
    before = contents(run)
    result = cli("train", "--out", run, "--resume", *flags(iters=6), "--json").json
    assert (result["resumed_from"], result["val_loss"]) == (6, untimed_rows(run)[-1]["full_val_loss"])
    assert contents(run) == before


def test_new_defaults_do_not_reach_an_old_run(monkeypatch, tmp_path):
    settings = {**TINY, "size": "tiny", "iters": 4}
    train("unbroken", **settings)
    with pytest.raises(Interrupted):
        train("broken", observer=stop_at(1), **settings)
    monkeypatch.setattr(recipe, "_RECIPES", {"tiny": {"weight_decay": 0.5, "schedule": "cosine"}})
    train("broken", resume=True)
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize(
    "args, cause",
    [
        (["--resume", "--learning-rate=0.5"], "--learning-rate is 0.01, not 0.5"),
        (["--resume", "--d-model=32", "--seed=3"], "--seed is 0, not 3"),
        (["--resume", "--iters=2"], "is at step 6"),
        (flags(), "already holds a run"),
    ],
)
def test_a_run_is_not_changed_by_mistake(cli, run, args, cause):
    before = contents(run)
    assert cause in refusal(cli("train", "--out", run, *args))
    assert contents(run) == before


def test_data_may_move_but_not_change(cli, tmp_path, monkeypatch):
    shutil.copy(TEXT, "book.txt")
    train("run", iters=1, **TINY | {"data": "book.txt"})
    monkeypatch.chdir(tmp_path / "run")
    assert train(".", resume=True, iters=2).step == 2
    moved = (tmp_path / "book.txt").rename(tmp_path / "moved.txt")
    assert "book.txt" in refusal(cli("train", "--out=.", "--resume", "--iters=3"))
    assert "give its place with --data" in refusal(cli("train", "--out=.", "--resume", "--iters=3"))
    assert train(".", resume=True, iters=3, data=moved).step == 3
    moved.write_bytes(TEXT.read_bytes().replace(b"forty", b"fifty"))
    assert "moved.txt has changed" in refusal(cli("train", "--out=.", "--resume", "--iters=4"))


def test_a_training_file_cannot_become_validation_data(tmp_path):
    (tmp_path / "more.txt").write_text("more words " * 20)
    train("run", iters=1, **TINY | {"data": [TEXT, "more.txt"]})
    with pytest.raises(UserError, match="--val-data"):
        train("run", resume=True, iters=2, data=TEXT, val_data="more.txt")


def test_a_torn_or_early_row_is_dropped(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "train_loss": 1.0}\n{"step": 8, "train_lo')
    train(run, resume=True, iters=8)
    assert [row["step"] for row in untimed_rows(run)] == [2, 3, 4, 6, 8]


@pytest.mark.parametrize("failing_file, kept", [(0, 6), (1, 7), (2, 7)])
def test_a_full_disk_leaves_a_whole_checkpoint(run, finished, monkeypatch, failing_file, kept):
    calls, save = itertools.count(), mx.save_safetensors

    def save_or_fail(file, *args):
        if next(calls) == failing_file:
            file.write(b"the start")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(file, *args)

    monkeypatch.setattr(mx, "save_safetensors", save_or_fail)
    with pytest.raises(UserError, match=f"No space left.*checkpoint of step {kept}"):
        train(run, resume=True, iters=7)
    assert np.array_equal(weights(run), weights(finished))
    assert train(run, resume=True).resumed_from == kept
    assert read_trained(run)[1]["step"] == 7


@pytest.mark.parametrize("save_every", [0, 1])
def test_a_huge_learning_rate_stops_the_run_and_leaves_a_sound_checkpoint(cli, save_every):
    message = refusal(cli("train", "--out=run", *flags(iters=50, learning_rate=1e9, save_every=save_every)))
    assert "not finite" in message and "learning rate" in message and "keeps its checkpoint" in message
    model, _ = runs.load("run")
    assert mx.isfinite(model(mx.array([[1, 2, 3]]))).all()


def test_a_mac_is_kept_awake_for_as_long_as_the_run_lasts(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "told")
    program = tmp_path / "caffeinate"
    program.write_text('#!/bin/sh\necho "$$ $*" > told\nexec sleep 600\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(process, "sys", type("sys", (), {"platform": "darwin"}))
    words = []

    class Listen(Observer):
        def started(self, start):
            words.extend((tmp_path / "told").read_text().split())

    train("run", iters=1, observer=Listen(), **TINY)
    assert words[1:] == ["-i", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(words[0]), 0)
