"""A format-1 run has no record of its training text, so `eval` and `--init-from` work it out."""

import dataclasses
import logging
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.holdout import trained
from mlx_triple.data.holdout.scoring import load_unseen
from mlx_triple.errors import UserError
from mlx_triple.support import storage
from tests.data.support import BYTES, assert_unseen, ids_of, json_lines, letters, write

FIXTURES = Path(__file__).parents[1] / "fixtures"


def old_run(folder, *paths, parent=None, **options):
    """What format 1 says of a run's data, and that data."""
    config = DataConfig(paths, version=1, mask_prompt=False, **options)
    corpus = prepare_corpus(config, BYTES, 8)
    data = {
        name: value
        for name, value in dataclasses.asdict(config).items()
        if name not in ("version", "text_field")
    }
    (folder / "best").mkdir(parents=True)
    storage.write_json(
        folder / "settings.json", {"data": data, "options": {"init_from": parent and str(parent)}}
    )
    notes = {"fingerprints": corpus.fingerprints, "train_tokens": len(corpus.train)}
    storage.write_arrays(folder / "optimizer-00000009.safetensors", {"step": mx.array(9)}, notes)
    return corpus


def unseen(run, path):
    return load_unseen(run, DataConfig([path], version=1), BYTES).packed()


def test_the_stored_fixture_is_scored_on_its_own_validation_text():
    text = FIXTURES / "text.txt"
    val = prepare_corpus(DataConfig([text], version=1), BYTES, 32).val
    assert ids_of(unseen(FIXTURES / "checkpoints" / "format-1-triple", text)) == ids_of(val)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_the_old_split_is_found_again_even_after_a_move(tmp_path, name):
    rows = json_lines({"text": letters(50 + seed, seed)} for seed in range(200))
    path = write(tmp_path / name, letters(20_000) if name == "a.txt" else rows)
    val = ids_of(old_run(tmp_path / "run", path).val)
    assert ids_of(unseen(tmp_path / "run", path)) == ids_of(unseen(tmp_path / "run" / "best", path)) == val
    assert ids_of(unseen(tmp_path / "run", path.rename(tmp_path / f"moved-{name}"))) == val


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_file_that_has_grown(tmp_path, monkeypatch, caplog, end):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(trained, "_BYTEWISE", 100 if end else 10_000)
    path = write(tmp_path / "a.txt", letters(5000) + end)
    old = old_run(tmp_path / "run", path)
    write(path, letters(5000) + end + letters(1000, 1))
    new = prepare_corpus(DataConfig([path]), BYTES, 8, parent=tmp_path / "run")
    assert_unseen(new.val, old.train, new.train)
    assert len(new.val) == 300 and len(unseen(tmp_path / "run", path)) == 1250
    assert "changed or gone" not in caplog.text


def test_a_file_that_was_edited_counts_as_trained_on(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    path = write(tmp_path / "in" / "a.txt", letters(5000))
    old = old_run(tmp_path / "run", path.parent)
    write(path, "A preface. " + letters(5000))
    with pytest.raises(UserError, match="--all"):
        unseen(tmp_path / "run", path)
    write(tmp_path / "in" / "b.txt", letters(5000, 1))
    assert_unseen(prepare_corpus(DataConfig([path.parent]), BYTES, 8, parent=tmp_path / "run").val, old.train)
    assert "changed or gone" in caplog.text


def test_a_chain_of_old_runs_and_their_validation_files(tmp_path):
    a, b, c = (write(tmp_path / "in" / f"{seed}.txt", letters(4000, seed)) for seed in range(3))
    first = old_run(tmp_path / "first", a)
    second = old_run(tmp_path / "second", b, val_data=[c], parent=tmp_path / "first")
    rest = unseen(tmp_path / "second", a.parent)
    assert_unseen(rest, first.train, second.train)
    assert len(rest) == len(first.val) + len(second.val)
