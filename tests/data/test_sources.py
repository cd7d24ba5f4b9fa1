import gzip
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from mlx_triple.data import encoder, readers
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import load_stream, prepare_corpus
from mlx_triple.errors import UserError
from tests.data.support import (
    AWKWARD,
    BOS,
    BYTES,
    CHAT,
    EOS,
    documents_of,
    ids_of,
    json_lines,
    prose,
    read_documents,
    write,
)

TEXT = "Première ligne\n\n\n  second line \n"
TEXTS = ["one\u2028two\u0085three", AWKWARD, "last"]
ROWS = json_lines({"text": text, "id": 1} for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("dossier é/a b.txt", TEXT.encode(), "utf-8"),
        ("a", TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        ("a.txt", TEXT.replace("\n", "\r").encode(), "utf-8"),
        ("a.TXT.GZ", gzip.compress(TEXT.encode("utf-8-sig")), "utf-8"),
        ("a.txt", TEXT.replace("\n", "\r\n").encode("utf-16"), "utf-16"),
        ("a.txt", ("\ufeff" + TEXT).encode("utf-16-be"), "utf-16-be"),
        ("a.txt", TEXT.encode("cp1252"), "cp1252"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_text_file_is_one_document_however_it_was_saved(tmp_path, monkeypatch, name, content, encoding):
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 3)
    stream = load_stream(write(tmp_path / name, content), BYTES, encoding=encoding)
    assert ids_of(stream) == [BOS, *TEXT.encode(), EOS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ROWS.encode()),
        ("a.json", ROWS.rstrip("\n").encode()),
        ("a.jsonl", ROWS.replace("\n", "\r\n \r\n").encode("utf-8-sig")),
        ("a.ndjson", ROWS.replace("\n", "\n\ufeff").encode()),
        ("a.jsonl", (ROWS + '{"text": ""}\n').encode()),
        ("a.jsonl.gz", gzip.compress(ROWS.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_however_they_were_saved(tmp_path, name, content):
    assert read_documents(write(tmp_path / name, content)) == TEXTS


def test_every_kind_of_row_in_json_lines_and_parquet(tmp_path):
    rows = [{"text": "plain"}, {"prompt": "Q", "completion": "A"}, {"messages": CHAT[:3]}]
    expected = [
        "plain",
        "user:\nQ\nassistant:\nA",
        "system:\nBe brief.\nuser:\nWhat is 2 + 2?\nassistant:\nFour.",
    ]
    assert read_documents(write(tmp_path / "a.jsonl", json_lines(rows))) == expected
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    assert read_documents(tmp_path / "a.parquet") == expected


def test_content_in_parts_and_tool_calls(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "é"}]}
    path = write(
        tmp_path / "a.jsonl", json_lines([{"messages": [{"role": "User ", "content": parts}, call]}])
    )
    assert read_documents(path) == ['user:\nab\nassistant:\n[{"name": "é"}]']


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "cut', "broken JSON"),
        ('["text"]', "one JSON object"),
        ('{"body": "a"}', "expected 'text'.*found 'body'"),
        ('{"prompt": "a"}', "'completion', but found 'prompt'"),
        ('{"text": null}', "'text' is null"),
        ('{"prompt": "a", "completion": null}', "'completion' is null"),
        ('{"text": 7}', "'text' must be a string"),
        (r'{"text": "\ud83d"}', "lone surrogate"),
        ('{"messages": []}', "at least one message"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "the role 'gpt' is none of"),
        ('{"messages": ["hi"]}', "'role' and 'content'"),
        ('{"messages": [{"role": "user", "content": null}]}', "'content' must be a string, but is null"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 5: .*{message}"):
        read_documents(write(tmp_path / "a.jsonl", f"{ROWS}\n{row}\n{ROWS}"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"line\r\n" * 99_999 + b"caf\xe9\n", r"a\.txt, line 100000: not valid utf-8.*--encoding"),
        ("a.jsonl", ROWS.encode() + b'{"text": "\xe9"}', r"a\.jsonl, line 4: not valid utf-8"),
        ("a.txt", "text".encode("utf-16"), "line 1: not valid utf-8"),
        ("a.txt", "中".encode()[:2], "line 1: not valid utf-8"),
        ("a.txt", b"", r"a\.txt is empty"),
        ("a.txt", "\ufeff\r\n".encode(), r"a\.txt is empty"),
        ("a.jsonl", b"\n\n", r"a\.jsonl is empty"),
        ("a.json", json.dumps([{"text": "a"}], indent=1).encode(), "each line must be one object"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "not a whole gzip file"),
        ("a.txt.gz", b"text", "not a whole gzip file"),
        ("a.parquet", b"text", "not a readable Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_documents(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"text": ["a", None]}, "row 2: 'text' is null"), ({"body": ["a"]}, "found 'body'")],
)
def test_bad_parquet_rows(tmp_path, columns, message):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=message):
        read_documents(tmp_path / "a.parquet")


def test_paths_and_settings_that_cannot_work(tmp_path):
    with pytest.raises(UserError, match=r"no such file or folder: .*nothing"):
        read_documents(tmp_path / "nothing")
    with pytest.raises(UserError, match=r"holds no \.txt"):
        read_documents(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe or a device"):
        read_documents(tmp_path / "pipe")
    for settings in ({"encoding": "rot13"}, {"val_fraction": 0}, {"val_fraction": 5}, {"data": 3}):
        with pytest.raises(UserError, match=next(iter(settings))):
            DataConfig(**settings)


def test_a_folder_gives_its_texts_in_order_and_nothing_else(tmp_path):
    kept = ["a.md", "b/the-train.txt", "c.txt", "train.md"]
    others = ["README.md", ".hidden.txt", "._c.txt", ".git/x.txt", "info.json", "photo.png"]
    for name in [*kept, *others, "runs/a/metrics.jsonl", "runs/a/model.safetensors"]:
        write(tmp_path / name, name)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert read_documents(tmp_path) == read_documents(tmp_path, tmp_path / "c.txt") == kept


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train-00000-of-00001.txt", "validation-00000-of-00001.txt", "test-00000-of-00001.txt"),
        ("train/a.txt", "val/a.txt", "test/a.txt"),
        ("data/train-0.txt", "data/validation-0.txt", "data/test-0.txt"),
    ],
)
def test_a_folder_with_splits(tmp_path, names):
    for name in names:
        write(tmp_path / name, name)
    corpus = prepare_corpus(DataConfig([tmp_path]), BYTES, 8)
    assert documents_of(corpus.train) == [names[0]]
    assert documents_of(corpus.val) == read_documents(tmp_path, split="valid") == [names[1]]


@pytest.mark.parametrize(("other", "scored"), [("train.txt", "test.txt"), ("test.txt", "valid.txt")])
def test_only_a_folders_held_out_part_is_scored(tmp_path, other, scored):
    for name in (other, scored):
        write(tmp_path / "splits" / name, name)
    extra = write(tmp_path / "extra.txt", "extra")
    assert read_documents(tmp_path / "splits", extra, split="valid") == [scored, "extra"]
    corpus = prepare_corpus(DataConfig([extra], val_data=[tmp_path / "splits"]), BYTES, 4)
    assert documents_of(corpus.val) == [scored]


def test_a_long_text_gets_the_ids_of_the_whole(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1500)
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 777)
    text = prose(3000) + "a" * 900 + " " * 900 + "模型记忆，" * 200 + AWKWARD * 9
    whole = [tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id]
    assert ids_of(load_stream(write(tmp_path / "a.txt", text), tokenizer)) == whole
    assert (
        ids_of(load_stream(write(tmp_path / "a.jsonl", json_lines([{"text": text}] * 2)), tokenizer))
        == whole * 2
    )


def test_a_text_with_nowhere_to_cut_is_still_cut_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(encoder, "LONGEST_WORD", 500)
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1)
    parts = [part.codes.tolist() for part in encoder.encode_documents([["ACGT" * 99] * 20], BYTES, False)]
    assert max(map(len, parts)) < 1000
    assert [token for part in parts for token in part] == [~BOS, *b"ACGT" * 99 * 20, EOS]
