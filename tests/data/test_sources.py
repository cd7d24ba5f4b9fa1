import csv
import gzip
import io
import json
import os
import random
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from mlx_triple.data import encoder, source_file
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import load_stream
from mlx_triple.errors import UserError
from tests.data.support import (
    AWKWARD,
    BOS,
    BYTES,
    CHAT,
    EOS,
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
    monkeypatch.setattr(source_file, "BLOCK_CHARACTERS", 3)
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


@pytest.mark.parametrize("suffix", ["gz", "zst", "xz", "bz2"])
def test_compressed_files_are_read_to_the_end_or_refused(tmp_path, suffix):
    path = tmp_path / "in" / f"a.jsonl.{suffix}"
    path.parent.mkdir()
    for mode in ("wb", "ab"):  # two members, as `cat` and parallel compressors write them
        with xopen(path, mode, threads=0) as file:
            file.write(ROWS.encode())
    assert read_documents(path) == read_documents(path.parent) == TEXTS * 2
    with pytest.raises(UserError, match=rf"b\.jsonl\.{suffix} is not a whole"):
        read_documents(write(tmp_path / f"b.jsonl.{suffix}", path.read_bytes()[:-9]))


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("seed", range(12))
def test_rows_come_back_from_every_format_at_any_block_size(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(source_file, "BLOCK_CHARACTERS", draw.choice([40, 53, 4096]))
    alphabet = [*'ab ,;|\t\n"\\[]{}é😀\u2028', "null", "\n\n"]
    texts = ["x" + "".join(draw.choices(alphabet, k=draw.randrange(40))) for _ in range(12)]
    name = draw.choice(["text", "Text", " TEXT"])
    rows = [{"id": 1.5e300, name: text} for text in texts]
    cells = [["id", name], *enumerate(texts)]
    files = {
        "a.json": json.dumps(rows, indent=draw.choice([None, 2])),
        "b.json": json.dumps(texts),
        "c.jsonl": "".join(json.dumps(row, indent=1) + "\n{}\nnull\n" for row in rows),
        "d.CSV": "\ufeff" + table(cells, delimiter=draw.choice(",;|")),
        "e.tsv": table(cells, delimiter="\t", quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
        "f.csv": table([[name], *([text] for text in texts)], delimiter=draw.choice(",;")),
        "g.txt": json_lines(rows),
        "h.txt": "\n<|endoftext|>\n".join(texts),
    }
    for file, content in files.items():
        assert read_documents(write(tmp_path / file, content)) == texts, file


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"He said ""hi"", twice."\n2,Two words here\n',
        'sep=;\r\nID; Text\r\n1;"He said ""hi"", twice."\r\n;\r\n\r\n2;Two words here;;\r\n',
        'My stories,\n,\n,story\n0,"He said ""hi"", twice."\n1,Two words here\n2,\n',
        'review\tlabel\n"He said ""hi"", twice."\tgood\nreview\tlabel\nTwo words here\tbad',
        'date, story\n2 May 2024, "He said ""hi"", twice."\n3 May 2024, Two words here\n',
        'Story\nHe said "hi", twice.\nTwo words here\n',
        'title,body\nA long old title,"He said ""hi"", twice."\nAnother,Two words here\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    assert read_documents(write(tmp_path / "a.csv", content)) == ['He said "hi", twice.', "Two words here"]


def test_the_text_field_is_asked_for_only_if_it_is_ambiguous(tmp_path, cli):
    rows = [{"url": "a.org/1", "Story": "Once upon a time", "year": "1999"}]
    assert read_documents(write(tmp_path / "a.jsonl", json_lines(rows))) == ["Once upon a time"]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_documents(tmp_path / "a.parquet") == ["Once upon a time"]
    path = write(tmp_path / "b.jsonl", json_lines([{**rows[0], "gist": "It was long ago"}]))
    with pytest.raises(UserError, match=r"any of 'story', 'gist'; name it with --text-field"):
        read_documents(path)
    assert read_documents(path, text_field="story") == ["Once upon a time"]
    assert read_documents(path, text_field="Gist") == ["It was long ago"]
    with pytest.raises(UserError, match=r"expected 'typo', but found 'url', 'story'"):
        read_documents(path, text_field="typo")
    assert (
        cli("tokenizer", "train", "--data", path, "--text-field", "gist", "--out", tmp_path / "t").code == 0
    )


@pytest.mark.parametrize("size", [1, 5, 4096])
def test_a_separator_line_ends_a_document(tmp_path, monkeypatch, size):
    monkeypatch.setattr(source_file, "BLOCK_CHARACTERS", size)
    text = "<|endoftext|>\none\n\n<|endoftext|> \n<|endoftext|>\n"
    text += "see <|endoftext|>\n<|endoftext|>x\n<|endoftext|>"
    expected = ["one\n", "see <|endoftext|>\n<|endoftext|>x"]
    assert read_documents(write(tmp_path / "a.txt", text.replace("\n", "\r\n"))) == expected
    assert read_documents(write(tmp_path / "a.jsonl", json_lines([{"text": text}]))) == expected


def test_a_row_wrapped_in_the_tokenizers_bos_and_eos_is_its_documents(tokenizer, tmp_path):
    bos, eos = (tokenizer.special_tokens[role] for role in ("bos_token", "eos_token"))
    wrapped = json_lines([{"text": f"{bos}the gate{eos} {bos}the scan{eos}\n"}])
    plain = json_lines([{"text": "the gate"}, {"text": "the scan"}])
    first, second = (
        load_stream(write(tmp_path / n, c), tokenizer) for n, c in [("a.json", wrapped), ("b.json", plain)]
    )
    assert ids_of(first) == ids_of(second)


def tar(content):
    file, entry = io.BytesIO(), tarfile.TarInfo("a.txt")
    entry.size = len(content)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "cut', "broken JSON"),
        ("7", "one JSON object"),
        pytest.param('{"text": ' + "[" * 100_000, "nested too deeply", id="nested"),
        ('{"body": "a"}', "expected 'text'.*found 'body'"),
        ('{"prompt": "a"}', "'completion', but found 'prompt'"),
        ('{"text": null}', "'text' is null"),
        ('{"prompt": "a", "completion": null}', "'completion' is null"),
        ('{"text": 7}', "'text' must be a string"),
        (r'{"text": "\ud83d"}', "lone surrogate"),
        ('{"messages": []}', "at least one message"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "the role 'narrator' is none of"),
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
        ("a.txt", "text".encode("utf-16"), r"a\.txt is not utf-8 text.*--encoding utf-16"),
        ("a.txt", "some text".encode("utf-16-le"), "not utf-8 text.*utf-16-le"),
        ("a.txt", "тексттекст".encode("utf-16-be"), "not utf-8 text.*utf-16"),
        ("a.tar.gz", tar(b"text " * 9999), "not utf-8 text.*archive"),
        ("train.bin", np.arange(32, 127, dtype="<u2").tobytes(), "not utf-8 text.*token ids"),
        ("a.txt", b"text " * 999 + bytes(4096) + b"text", "binary data"),
        ("a.rtf", rb"{\rtf1\ansi Once upon a time.}", "it is rich text"),
        ("a.docx", b"PK\3\4\x14\0\0\0" + b"\xff text" * 999, r"zip archive.*\.docx"),
        ("a.jsonl", b'{"url": "a.b/c", "doc": {"text": "Once upon a time"}}', "'doc' must be a string"),
        ("a.json", b'{"version": "v1", "data": ["Once upon a time"]}', "'data' must be a string"),
        ("a.jsonl", b'{"id": "a1", "words": ["Once", "upon"]}', "any of 'id', 'words'"),
        ("a.pdf", b"%PDF-1.4\n1 0 obj", "it is a PDF"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"1,Once upon a time.\n2,And then.\n", r"a\.csv has no header"),
        ("a.csv", b"Once upon a time, there was.\nAnd then.\n", r"a\.csv has no header"),
        ("a.csv", b"id,text\n1,a\n2,b, c\n3,d\n", "line 3: 3 cells under 2 columns"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: broken quotes"),
        ("a.csv", b"text,Text\na,b\n", "two columns named 'text'"),
        ("a.csv", b"id,text\n", r"a\.csv is empty"),
        ("a.json", b'{"version": "v1", "data": [{"text": "a"}]}', "found 'version', 'data'"),
        ("a.txt", "中".encode()[:2], "line 1: not valid utf-8"),
        ("a.txt", b"", r"a\.txt is empty"),
        ("a.txt", "\ufeff\r\n".encode(), r"a\.txt is empty"),
        ("a.jsonl", b"\n\n", r"a\.jsonl is empty"),
        ("a.json", b'[\n{"text": "a"},\n', "line 1: broken JSON .*never closed"),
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
    [({"text": ["a", None]}, "row 2: 'text' is null"), ({"size": [1]}, "found 'size'")],
)
def test_bad_parquet_rows(tmp_path, columns, message):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=message):
        read_documents(tmp_path / "a.parquet")


def test_paths_and_settings_that_cannot_work(tmp_path):
    with pytest.raises(UserError, match=r"no such file or folder: .*nothing"):
        read_documents(tmp_path / "nothing")
    with pytest.raises(UserError, match="holds no text"):
        read_documents(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe or a device"):
        read_documents(tmp_path / "pipe")
    for settings in (
        {"encoding": "rot13"},
        {"val_fraction": 0},
        {"val_fraction": 1e-300},
        {"val_fraction": 5},
        {"data": 3},
    ):
        with pytest.raises(UserError, match=next(iter(settings))):
            DataConfig(**settings)


def test_a_long_text_gets_the_ids_of_the_whole(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1500)
    monkeypatch.setattr(source_file, "BLOCK_CHARACTERS", 777)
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
