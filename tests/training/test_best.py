"""A run folder gives its best model, and still resumes from its last step."""

import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError, runs
from mlx_triple.training import validation
from mlx_triple.training.events import Interrupted
from mlx_triple.training.folder import read_trained
from mlx_triple.training.job import train
from tests.training.support import (
    TEXT,
    TINY,
    assert_same_weights,
    flags,
    latest_weights,
    refusal,
    stop_at,
    untimed_rows,
    weights,
)

pytestmark = pytest.mark.usefixtures("no_plots")

# The training text has none of these, so the validation loss soon rises.
UNSEEN = "0123456789+*/<=>@#$%&()[]^_{|}~"
OVERFITTING = {**TINY, "iters": 30, "steps_per_eval": 2}


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfitted")
    (folder / "other.txt").write_text(UNSEEN)
    train(folder / "run", val_data=folder / "other.txt", **OVERFITTING)
    return folder / "run"


@pytest.fixture
def copy(overfitted):
    return shutil.copytree(overfitted, Path("copy"))


def test_every_reader_gets_the_model_with_the_lowest_validation_loss(cli, overfitted, copy):
    import mlx_lm

    *_, last = rows = [row for row in untimed_rows(overfitted) if "val_loss" in row]
    best = min(rows, key=lambda row: row["val_loss"])
    assert best["val_loss"] < last["val_loss"] - 0.01
    result = cli("train", "--out", copy, "--resume", "--json")
    assert result.json["best_step"] == last["best_step"] == best["step"]
    assert f"Step {best['step']} scored best, and is the run's model" in result.err
    assert result.json["val_loss"] == pytest.approx(best["val_loss"], rel=1e-5)
    for name in (copy, copy / "best"):
        scores = cli("eval", name, "--data", overfitted.parent / "other.txt", "--json").json
        assert scores["loss"] == pytest.approx(best["val_loss"], rel=1e-5)
    theirs, _ = mlx_lm.utils.load_model(copy, trust_remote_code=True)
    assert mx.array_equal(theirs.embed.weight, runs.load_model(copy / "best").embed.weight)
    assert "--init-from" in refusal(cli("train", "--out", copy / "best", "--resume"))


def test_a_run_stopped_past_its_best_resumes_from_its_last_step(overfitted):
    with pytest.raises(Interrupted) as stop:
        train("run", val_data=overfitted.parent / "other.txt", observer=stop_at(27), **OVERFITTING)
    assert read_trained(Path("run"))[1]["step"] == stop.value.summary.best_step < 26
    assert train("run", resume=True).resumed_from == 27
    assert_same_weights("run", overfitted)


def test_before_any_validation_the_folder_gives_the_latest_weights():
    with pytest.raises(Interrupted):
        train("run", iters=6, observer=stop_at(3), **TINY)
    assert np.array_equal(weights("run"), latest_weights("run"))


@pytest.mark.parametrize("name", ["model.safetensors", "best/model.safetensors", "best/config.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"torn")])
def test_either_copy_mends_the_other(overfitted, copy, name, damage):
    damage(copy / name)
    assert train(copy, resume=True, iters=31).step == 31
    for home in (copy, copy / "best"):
        assert np.array_equal(weights(home), weights(overfitted))


def test_with_both_copies_lost_the_last_step_takes_over_and_is_scored_afresh(cli, overfitted, copy):
    for home in (copy, copy / "best"):
        (home / runs.WEIGHTS).write_bytes(b"torn")
    result = cli("train", "--out", copy, "--resume", "--json")
    assert "is damaged" in result.err
    assert result.json["val_loss"] == pytest.approx(untimed_rows(overfitted)[-1]["val_loss"], rel=1e-5)
    assert np.array_equal(weights(copy), latest_weights(overfitted))


def test_weights_from_elsewhere_are_not_overwritten(copy):
    runs.save_model(copy, *runs.load(copy))
    with pytest.raises(UserError, match="was not written by train"):
        train(copy, resume=True, iters=31)


def test_a_run_of_format_1_keeps_its_layout_and_survives_a_damaged_best(cli):
    old = shutil.copytree(TEXT.parent / "checkpoints" / "format-1-triple", Path("old"))
    train(old, resume=True, data=TEXT, iters=21)
    (old / "best" / runs.WEIGHTS).write_bytes(b"torn")
    assert cli("train", "--out=old", "--resume", "--iters=22", "--json").json["best_step"] == 22
    assert [runs.read_config(home)["format_version"] for home in (old, old / "best")] == [1, 1]
    assert read_trained(old)[1] == {"step": 22}
    assert not any(name.startswith("weights.") for name in mx.load("old/optimizer-00000022.safetensors"))


def test_the_loss_with_context_is_that_of_one_stream_and_is_bounded(cli, monkeypatch):
    Path("val.txt").write_text("A gull stood on the rail, and watched the far bank. " * 3)
    result = cli("train", "--out=run", *flags(iters=4, val_data="val.txt"), "--json")
    streamed = cli("eval", "run", "--data=val.txt", "--stream", "--json").json
    assert result.json["val_loss_with_context"] == pytest.approx(streamed["loss"], rel=1e-5)
    assert result.json["val_loss_with_context"] != result.json["val_loss"]
    assert f"With context: {streamed['bits_per_byte']:.3f} bits/byte" in result.err
    monkeypatch.setattr(validation, "STREAM_TOKENS", 40)
    assert train("run", resume=True, iters=5).val_tokens_with_context == 40
