"""No validation text is trained on, however the data is copied or grown."""

import logging
import random
import string

import numpy as np
import pytest

from mlx_triple.data import corpus as corpus_module
from mlx_triple.data import ranges
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.holdout import passages
from mlx_triple.data.holdout.saved import RECORD, SPLIT, read_split, write_split
from mlx_triple.data.holdout.scoring import load_unseen
from mlx_triple.data.run_files import find_files
from mlx_triple.data.store import open_store
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.errors import UserError
from mlx_triple.support.storage import write_json
from tests.data.support import (
    BYTES,
    assert_unseen,
    documents_of,
    ids_of,
    json_lines,
    letters,
    phrases,
    texts_of,
    write,
)


def prepare(*paths, tokenizer=BYTES, parent=None, **options):
    return prepare_corpus(DataConfig(paths, **options), tokenizer, 64, parent=parent)


def save(folder, corpus):
    """A run folder, as far as its data goes."""
    folder.mkdir()
    write_json(folder / "settings.json", {"data": {"version": 2}})
    write_split(folder, corpus.split)
    return folder


def chat(question, answer, system="Answer briefly. " * 30):
    turns = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


@pytest.mark.parametrize("seed", range(10))
def test_ranges_behave_as_sets(seed):
    draw = np.random.default_rng(seed)
    first, second = (np.sort(draw.integers(0, 60, (draw.integers(0, 6), 2)), axis=1) for _ in range(2))
    a, b = (set(ranges.positions(part).tolist()) for part in (first, second))
    for result, expected in ((ranges.union, a | b), (ranges.subtract, a - b), (ranges.intersect, a & b)):
        assert ranges.positions(result(first, second)).tolist() == sorted(expected)
    pieces = ranges.cut(ranges.union(first), np.arange(0, 70, 7))
    assert ranges.positions(pieces).tolist() == sorted(a)
    assert (pieces[:, 0] // 7 == (pieces[:, 1] - 1) // 7).all()
    assert (
        ranges.positions(ranges.select(pieces, np.array([[0, len(a) // 2]]))).tolist()
        == sorted(a)[: len(a) // 2]
    )


@pytest.mark.parametrize("dense", [False, True])
def test_every_passage_is_found_and_little_else(tmp_path, tokenizer, monkeypatch, dense):
    monkeypatch.setattr(passages, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(passages, "SORTED_AT_ONCE", 20)
    draw, known = random.Random(0), letters(4000)
    copies = [known[at : at + draw.randint(191, 260)] for at in draw.sample(range(3700), 8)]
    text = "".join(f"{letters(500, seed).upper()}{copy}" for seed, copy in enumerate(copies, 1))
    first, second = (
        open_store(find_files(DataConfig([write(tmp_path / name, content)])).train, tokenizer)
        for name, content in (("a.txt", known), ("b.txt", text))
    )
    if first.byte_lengths is None or second.byte_lengths is None:
        pytest.skip("this tokenizer cannot spell the letters")
    record = passages.make_record(first.documents, first.documents.everything, dense)
    found = passages.find(second.documents, second.documents.everything, record, not dense)
    rest = "".join(texts_of(second.stream(ranges.subtract(second.documents.everything, found)), tokenizer))
    assert rest.isupper() and len(rest) >= 8 * (500 - 2 * passages.BLOCK)


LAYOUTS = {
    "twice": lambda text: [text, text],
    "forty times": lambda text: [text] * 40,
    "in one file": lambda text: [text * 7],
    "shifted": lambda text: [text, "abc" + text[17:], text[700:] + text[:700]],
    "in parts": lambda text: [text, *(text[at : at + 250] for at in range(0, len(text), 250))],
}


@pytest.mark.parametrize("size", [1500, 20_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_copies_fall_on_one_side(tmp_path, layout, size):
    text = letters(size)
    for number, content in enumerate(LAYOUTS[layout](text)):
        write(tmp_path / f"{number}.txt", content)
    corpus = prepare(tmp_path)
    assert_unseen(corpus.val, corpus.train)
    assert 0.025 * size <= len(corpus.val) <= 0.06 * (len(corpus.train) + len(corpus.val))
    assert len(set(phrases(corpus.train))) > 0.85 * size


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_of_copies(tmp_path, seed):
    draw = random.Random(seed)
    stock = [letters(draw.choice([200, 450, 3000]), 100 * seed + n) for n in range(draw.choice([3, 30]))]
    rows = [
        {"text": "".join(draw.choices(stock, k=draw.choice([1, 4])))} for _ in range(draw.choice([5, 60]))
    ]
    path = write(tmp_path / "a.jsonl", json_lines(rows))
    corpus = prepare(path, val_fraction=draw.choice([0.02, 0.05, 0.3]))
    assert_unseen(corpus.val, corpus.train)


@pytest.mark.parametrize("seed", range(12))
def test_passages_that_a_held_out_stretch_cuts_in_two(tmp_path, seed):
    draw, text = random.Random(seed), letters(1500, seed)
    quotes = "".join(text[at : at + 200] for at in draw.sample(range(1300), 6))
    corpus = prepare(write(tmp_path / "a.txt", text + quotes), val_fraction=0.3)
    assert_unseen(corpus.val, corpus.train)
    assert len(set(phrases(corpus.val))) > 0.7 * len(phrases(corpus.val))


@pytest.mark.parametrize("held", [40, 95, 96, 97])
def test_a_short_stretch_stays_apart_from_the_text_around_it(tmp_path, held):
    assert len(prepare(write(tmp_path / "a.txt", letters(10 * held - 2)), val_fraction=0.1).val) == held


def test_copies_are_found_in_any_tokenizer(tmp_path, shared_data):
    tokenizer, text = load_tokenizer(shared_data / "minimind"), letters(3000)
    corpus = prepare(write(tmp_path / "a.txt", text + "x" + text[1:] + text[2:]), tokenizer=tokenizer)
    assert_unseen(corpus.val, corpus.train, tokenizer=tokenizer)


@pytest.mark.parametrize("pack", [True, False])
def test_short_rows_repeat_whole(tmp_path, pack):
    rows = [{"text": letters(30, seed)} for seed in range(200) for _ in range(2)]
    for order in (rows, random.Random(0).sample(rows, len(rows))):
        corpus = prepare(write(tmp_path / "a.jsonl", json_lines(order)), pack=pack)
        assert_unseen(corpus.val, corpus.train)
        assert len(set(documents_of(corpus.val))) == len(documents_of(corpus.val)) >= 5


def test_boilerplate_is_trained_on_and_not_scored(tmp_path):
    licence = letters(300).upper()
    rows = [{"text": licence + letters(1500, seed)} for seed in range(1, 41)]
    for copies in (1, 2):
        corpus = prepare(write(tmp_path / "a.jsonl", json_lines(rows * copies)))
        assert_unseen(corpus.val, corpus.train)
        assert sum(text.count(licence) for text in texts_of(corpus.train)) >= 35 * copies


@pytest.mark.parametrize("text", ["a" * 5000, "To be, or not to be. " * 300, letters(100) * 50])
def test_a_text_of_nothing_but_repeats_trains_without_validation(tmp_path, caplog, text):
    corpus = prepare(write(tmp_path / "a.txt", text))
    assert (documents_of(corpus.train), len(corpus.val)) == ([text], 0)
    assert "no validation" in caplog.text


def test_held_out_stretches_are_long_and_spread(tmp_path):
    split = prepare(write(tmp_path / "a.txt", letters(1_400_000))).split
    assert ranges.lengths(split.val).tolist() == [17_500] * 4
    assert (split.val[:, 0] // 350_000).tolist() == [0, 1, 2, 3]
    assert ranges.total(split.train) == 1_330_002


def test_chats_repeat_only_as_whole_rows(tmp_path):
    rows = [chat(f"Question {number}?", f"Answer {number}.") for number in range(100)]
    assert (
        len(prepare_corpus(DataConfig([write(tmp_path / "a.jsonl", json_lines(rows))]), BYTES, 600).val.spans)
        == 5
    )
    corpus = prepare_corpus(DataConfig([write(tmp_path / "a.jsonl", json_lines(rows * 3))]), BYTES, 600)
    train, val = texts_of(corpus.train), texts_of(corpus.val)
    assert len(val) == len(set(val)) >= 4 and not set(val) & set(train)
    assert len(train) == 300 - 3 * len(val)


def test_validation_files_lose_their_repeats_and_say_so(tmp_path, caplog):
    rows = [{"text": letters(298, seed)} for seed in range(23)]
    train = write(tmp_path / "a.jsonl", json_lines(rows[:20]))
    corpus = prepare(train, val_data=[write(tmp_path / "b.jsonl", json_lines(rows[19:]))])
    assert documents_of(corpus.val) == [row["text"] for row in rows[20:]]
    assert len(corpus.train) == 20 * 300 and "25.0% of the validation data repeats" in caplog.text
    for same in (train, write(tmp_path / "copy.jsonl", train.read_bytes())):
        caplog.clear()
        corpus = prepare(train, val_data=[same])
        assert_unseen(corpus.val, corpus.train)
        assert "100% of the validation data repeats" in caplog.text


@pytest.mark.parametrize("size", [1500, 20_000])
def test_a_chain_of_runs_never_validates_on_what_any_of_them_trained_on(tmp_path, size):
    text, trained, parent = letters(size), [], None
    changes = [(0, 0, 0.05), (0, 0, 0.05), (0, 0.2, 0.05), (0.1, 0, 0.3), (0, 0, 0.02), (0, 0.5, 0.5)]
    for number, (before, after, fraction) in enumerate(changes):
        text = letters(int(before * size), number + 10) + text + letters(int(after * size), number + 20)
        corpus = prepare(write(tmp_path / f"{number}.txt", text), parent=parent, val_fraction=fraction)
        trained.append(corpus.train)
        assert_unseen(corpus.val, *trained)
        if number == 1:
            assert corpus.split.val.tolist() == read_split(parent)["val"]
        parent = save(tmp_path / f"run{number}", corpus)
    # Back on the first text, only what no run of the chain has read is scored.
    assert_unseen(
        load_unseen(parent, DataConfig([tmp_path / "5.txt", tmp_path / "3.txt"]), BYTES).packed(), *trained
    )


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_new_text_is_trained_on_and_the_old_hold_out_stays(tmp_path, kind):
    def rows(seeds):
        return [
            {"text": letters(300, n)} if kind == "text" else chat(letters(30, n), "Yes", "") for n in seeds
        ]

    first = prepare(write(tmp_path / "a.jsonl", json_lines(rows(range(400)))))
    grown = write(tmp_path / "a.jsonl", json_lines(rows(range(1000, 1030)) + rows(range(400))))
    second = prepare(grown, parent=save(tmp_path / "run", first))
    assert set(texts_of(first.val)) <= set(texts_of(second.val))
    assert 0 < len(second.val) - len(first.val) < 0.1 * len(first.train) * 30 / 380  # of the 30 new rows


def test_starting_from_a_run_that_read_everything(tmp_path, caplog):
    path = write(tmp_path / "a.txt", letters(3000))
    run = save(tmp_path / "run", prepare(path, val_data=[write(tmp_path / "b.txt", letters(300, 1))]))
    assert not len(prepare(path, parent=run).val) and f"{run} was trained on it" in caplog.text
    with pytest.raises(UserError, match=r"trained on all of this data.*--all"):
        load_unseen(run, DataConfig([path]), BYTES)


def test_one_file_of_the_data_keeps_exactly_its_held_out_part(tmp_path):
    paths = [write(tmp_path / "in" / f"{seed}.txt", letters(30_000, seed)) for seed in range(2)]
    corpus = prepare(tmp_path / "in")
    run = save(tmp_path / "run", corpus)
    parts = [ids_of(load_unseen(run, DataConfig([path]), BYTES).packed()) for path in paths]
    assert parts[0] + parts[1] == ids_of(corpus.val)


def test_a_run_keeps_no_text_and_notices_damage(tmp_path):
    path = write(tmp_path / "a.txt", letters(3000))
    run = save(tmp_path / "run", prepare(path))
    kept = b"".join(file.read_bytes() for file in run.iterdir())
    text = path.read_bytes()
    assert not any(text[at : at + 6] in kept for at in range(2994))
    write(run / RECORD, bytes((run / RECORD).stat().st_size))
    with pytest.raises(UserError, match=f"{RECORD} is missing or damaged"):
        prepare(path, parent=run)
    write(run / SPLIT, (run / SPLIT).read_text().replace("[[0,", "[[1,"))
    with pytest.raises(UserError, match=f"{SPLIT} is damaged"):
        read_split(run)


def test_the_hashes_that_runs_keep_never_change(tmp_path):
    rows = [{"text": string.ascii_letters * 2}, {"text": "short"}]
    store = open_store(find_files(DataConfig([write(tmp_path / "a.jsonl", json_lines(rows))])).train, BYTES)
    record = passages.make_record(store.documents, store.documents.everything)
    assert record.tolist() == [0x2744741899A4C067, 0xD3FEF789B46CC0CA, 0xF7AEE53560D0ACC0]


def test_a_large_corpus_is_split_once(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "CACHED_FROM_TOKENS", 0)
    path = write(tmp_path / "a.txt", letters(3000))
    first = prepare(path).split
    assert ranges.total(prepare(path, val_fraction=0.1).split.val) == 300
    monkeypatch.setattr(corpus_module, "divide", None)
    np.testing.assert_equal(tuple(prepare(path).split), tuple(first))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("new", [["0.txt"], ["copy.txt"], ["valid.txt"], ["train.txt", "valid.txt"]])
def test_resuming_leaves_new_files_out(tmp_path, caplog, version, new):
    caplog.set_level(logging.INFO)
    for seed in (1, 2):
        write(tmp_path / "in" / f"{seed}.txt", letters(2000, seed))
    config = DataConfig([tmp_path / "in"], version=version)
    first = prepare_corpus(config, BYTES, 8)
    for name in new:
        write(tmp_path / "in" / name, letters(2000, 1 if name == "copy.txt" else 3))
    split = read_split(save(tmp_path / "run", first))
    again = prepare_corpus(config, BYTES, 8, unchanged=first.fingerprints, split=split)
    assert (ids_of(again.train), ids_of(again.val)) == (ids_of(first.train), ids_of(first.val))
    assert again.fingerprints == first.fingerprints
    assert f"leaves out {tmp_path / 'in' / new[0]}" in caplog.text
