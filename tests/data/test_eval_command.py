"""`train` and `eval` together: the figures count only text that the weights have not read."""

import math

import pytest

from mlx_triple.data.corpus import load_stream
from tests.data.support import BYTES, json_lines, letters, write

TINY = (
    "--d-model",
    32,
    "--layers",
    1,
    "--heads",
    2,
    "--state-dim",
    4,
    "--batch-size",
    8,
    "--sample-tokens",
    0,
)


@pytest.fixture
def train(cli, tmp_path):
    def run(name, data, *flags):
        return cli("train", *TINY, "--data", data, "--out", tmp_path / name, *flags, "--json").json

    return run


def test_random_letters_keep_their_entropy_however_they_are_copied_or_grown(cli, train, tmp_path):
    text, data, run = letters(400), tmp_path / "in", tmp_path / "run"
    write(data / "a.txt", text)
    write(data / "b.txt", text[7:])
    flags = ("--seq-len", 16, "--val-fraction", 0.2, "--learning-rate", 0.02, "--steps-per-eval", 0)
    summary = train("run", data, "--iters", 120, *flags)
    assert summary["train_loss"] / math.log(2) < 3 and summary["val_bits_per_byte"] > 4.6

    held, everything = (cli("eval", run, "--data", data, *more, "--json") for more in ([], ["--all"]))
    assert held.json["loss"] == pytest.approx(summary["val_loss"], rel=1e-4) and "--all" in held.err
    assert everything.json["tokens"] == len(load_stream(data, BYTES)) - 2
    assert everything.json["bits_per_byte"] < 4.6 and everything.json["tokens_left_out"] == 0

    grown = write(tmp_path / "grown.txt", letters(100, 1) + text + letters(100, 2))
    assert cli("eval", run, "--data", grown, "--json").json["bits_per_byte"] > 4.6
    assert train("next", grown, "--init-from", run, "--iters", 1, *flags)["val_bits_per_byte"] > 4.6
    other = cli("eval", run, "--data", write(tmp_path / "other.txt", letters(300, 3)), "--json")
    assert other.json["tokens"] == 301 and not other.err


def test_chats_are_scored_on_their_replies_after_the_whole_prompt(cli, train, tmp_path):
    def rows(seeds, length):
        return json_lines({"prompt": letters(length, seed), "completion": "Yes."} for seed in seeds)

    data, run = write(tmp_path / "a.jsonl", rows(range(40), 150)), tmp_path / "run"
    summary = train("run", data, "--iters", 1)
    held = cli("eval", run, "--data", data, "--json").json
    assert (held["tokens"], held["loss"]) == (2 * 5, pytest.approx(summary["val_loss"], rel=1e-4))
    longer = write(tmp_path / "b.jsonl", rows([98, 99], 400) + rows([0], 150))
    assert cli("eval", run, "--data", longer, "--json").json["tokens"] == 2 * 5
    assert cli("eval", run, "--data", longer, "--no-mask-prompt", "--json").json["tokens"] > 800


def test_rows_are_read_by_the_field_that_they_were_trained_by(cli, train, tmp_path):
    pairs = [(letters(120, seed), letters(120, 100 + seed)) for seed in range(20)]
    rows = json_lines({"prompt": one, "completion": two, "both": one + two} for one, two in pairs)
    data, run = write(tmp_path / "a.jsonl", rows), tmp_path / "run"
    summary = train("run", data, "--iters", 1, "--text-field", "both")
    held = cli("eval", run, "--data", data, "--json").json
    assert held["loss"] == pytest.approx(summary["val_loss"], rel=1e-4) and held["tokens_left_out"] > 4000
    other = write(tmp_path / "b.jsonl", json_lines([{"text": "New text."}]))
    assert cli("eval", run, "--data", other, "--json").json["tokens"] == 10
    table = write(tmp_path / "c.csv", "one,two\nOnce upon a time,And they all lived\n")
    assert cli("eval", run, "--data", table, "--context", table, "--text-field", "two").code == 0


def test_all_does_not_claim_to_leave_out_the_training_split(cli, train, tmp_path):
    write(tmp_path / "in" / "train.txt", letters(300))
    write(tmp_path / "in" / "valid.txt", letters(100, 1))
    train("run", tmp_path / "in", "--iters", 1)
    result = cli("eval", tmp_path / "run", "--data", tmp_path / "in", "--all", "--json")
    assert result.json["tokens"] == 402 and "left out" not in result.err


def test_context_helps_by_its_phrases_and_never_gives_the_scored_text_away(cli, train, tmp_path):
    book, run = write(tmp_path / "book.txt", letters(6000)), tmp_path / "run"
    train("run", book, "--iters", 20, "--seq-len", 16)

    def bits(data, context, *flags):
        return cli("eval", run, "--data", data, "--context", context, *flags, "--json").json["bits_per_byte"]

    assert bits(book, book, "--stream") > 4.6 and bits(book, book, "--all") > 4.6
    text = letters(600, 1)
    other = write(tmp_path / "other.txt", text)
    assert bits(other, write(tmp_path / "quote.txt", letters(300, 2) + text), "--stream") > 4.6
    phrases = " ".join(text[at : at + 60] for at in range(0, 600, 60))
    assert bits(other, write(tmp_path / "phrases.txt", phrases), "--stream") < 3

    train("plain", book, "--iters", 1, "--arch", "transformer")
    refused = cli("eval", tmp_path / "plain", "--data", book, "--context", book)
    assert refused.code == 1 and "phrase lookup" in refused.err
