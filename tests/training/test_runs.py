"""Opening run folders, sound and damaged."""

import json
import random

import mlx.core as mx
import numpy as np
import pytest

import mlx_triple
from mlx_triple import UserError, runs
from mlx_triple.training.job import train
from tests.training.support import SHAPE, weights


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_loading_runs_no_code_from_the_folder(run, finished):
    (run / runs.MODEL_FILE).write_text("raise SystemExit('executed')")
    assert np.array_equal(weights(run), weights(finished))


def test_a_model_saved_by_hand_comes_back(finished, tmp_path):
    model, tokenizer = mlx_triple.load(finished)
    model.set_dtype(mx.bfloat16)
    runs.save_model(tmp_path / "déjà vu [1]", model, tokenizer)
    again, _ = mlx_triple.load(tmp_path / "déjà vu [1]")
    assert again.config == model.config
    assert mx.array_equal(again.embed.weight, model.embed.weight)


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda run: edit_json(run / "config.json", format_version=runs.FORMAT_VERSION + 1), "newer"),
        (lambda run: edit_json(run / "config.json", format_version=None), "damaged"),
        (lambda run: edit_json(run / "config.json", model_type="llama"), "not an mlx-triple run"),
        (lambda run: edit_json(run / "config.json", heads="two"), "config.json is damaged"),
        (lambda run: (run / "config.json").write_text("{"), "config.json is damaged"),
        (lambda run: (run / "config.json").write_text("[]"), "config.json is damaged"),
        (lambda run: (run / "config.json").unlink(), "no config.json"),
        (lambda run: (run / "config.json").write_text("[" * 100_000), "config.json is damaged"),
        (lambda run: (run / "tokenizer.json").write_text("{"), "tokenizer.json"),
    ],
)
def test_damage_is_named_on_loading_and_on_resuming(run, damage, cause):
    damage(run)
    with pytest.raises(UserError, match=cause):
        mlx_triple.load(run)
    with pytest.raises(UserError, match=cause):
        train(run, resume=True, iters=7)


def test_a_tokenizer_too_large_for_the_model_is_refused(finished, tmp_path):
    model = mlx_triple.build_model("transformer", vocab_size=100, **SHAPE)
    runs.save_model(tmp_path / "mixed", model, mlx_triple.load(finished)[1])
    with pytest.raises(UserError, match="tokenizer has 259 tokens"):
        mlx_triple.load(tmp_path / "mixed")


def test_weights_of_another_shape_are_refused(run):
    edit_json(run / "config.json", d_model=32)
    with pytest.raises(UserError, match="do not fit"):
        mlx_triple.load(run)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer-00000006.safetensors"])
def test_any_cut_or_changed_byte_of_a_checkpoint_is_noticed(run, name):
    whole, draw = (run / name).read_bytes(), random.Random(0)
    header = 8 + int.from_bytes(whole[:8], "little")
    for _ in range(8):
        at = draw.randrange(header, len(whole))
        for damaged in (
            whole[: draw.choice([at, at % header])],
            whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :],
        ):
            (run / name).write_bytes(damaged)
            with pytest.raises(UserError, match=f"{name} is damaged"):
                mlx_triple.load(run) if name == runs.WEIGHTS else train(run, resume=True)


@pytest.mark.parametrize("name, text", [("optimizer-00000006.safetensors", None), ("settings.json", "{}")])
def test_lost_training_state_stops_a_resume_but_not_the_model(run, name, text):
    (run / name).unlink() if text is None else (run / name).write_text(text)
    with pytest.raises(UserError, match=name.split("-")[0]):
        train(run, resume=True)
    assert np.isfinite(weights(run)).all()


def test_a_stray_copy_does_not_replace_the_weights(cli, run, finished):
    stray = {name: array + 1 for name, array in mx.load(str(run / runs.WEIGHTS)).items()}
    mx.save_safetensors(str(run / "model_old.safetensors"), stray)
    assert np.array_equal(weights(run), weights(finished))
    assert "model_old.safetensors is ignored" in cli("info", run).err
    (run / runs.WEIGHTS).unlink()
    with pytest.raises(UserError, match=r"model\.safetensors is missing"):
        mlx_triple.load(run)


def test_the_shards_of_a_converted_model_are_joined(run, finished):
    arrays = list(mx.load(str(finished / runs.WEIGHTS)).items())
    (run / runs.WEIGHTS).unlink()
    (run / runs.SHARDS).write_text("{}")
    for number, part in enumerate((arrays[:3], arrays[3:]), start=1):
        mx.save_safetensors(str(run / f"model-{number:05d}-of-00002.safetensors"), dict(part))
    assert np.array_equal(weights(run), weights(finished))
