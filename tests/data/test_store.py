import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_triple.data import encoder, fingerprints
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import load_stream, prepare_corpus
from mlx_triple.data.tokenizer import Tokenizer, load_tokenizer
from mlx_triple.data.vocabulary import byte_definition
from mlx_triple.errors import UserError
from tests.data.support import BYTES, CHAT, documents_of, ids_of, json_lines, prose, read_documents, write

TEXT = prose(200)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_TRIPLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.txt", TEXT)


def tokenizes(path, tokenizer=BYTES, **options):
    calls = []
    load_stream(path, tokenizer, progress=lambda *call: calls.append(call), **options)
    return bool(calls)


def test_a_second_start_reads_nothing(path, monkeypatch):
    monkeypatch.setattr(fingerprints, "SETTLED_NANOSECONDS", 0)
    assert tokenizes(path)
    monkeypatch.setattr(fingerprints, "_digest", None)
    assert not tokenizes(path)


def test_a_touched_file_is_the_same_data(path):
    before = prepare_corpus(DataConfig([path]), BYTES, 8).fingerprints
    os.utime(path, (1, 1))
    assert not tokenizes(path)
    moved = path.rename(path.with_name("b.txt"))
    prepare_corpus(DataConfig([moved]), BYTES, 8, unchanged=before)


def test_a_change_that_keeps_size_and_time_is_noticed(path, cache):
    old = load_stream(path, BYTES)
    before, status = prepare_corpus(DataConfig([path]), BYTES, 8).fingerprints, path.stat()
    write(path, TEXT.replace("the", "THE"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UserError, match=r"a\.txt has changed"):
        prepare_corpus(DataConfig([path]), BYTES, 8, pytest.fail, unchanged=before)
    assert read_documents(path) == [TEXT.replace("the", "THE")]
    assert documents_of(old) == [TEXT]  # a run in progress keeps its tokens
    assert len(list(cache.rglob("codes"))) == 1


def test_added_and_removed_files_are_named(tmp_path):
    config = DataConfig([write(tmp_path / "in" / "a.txt", TEXT).parent])
    before = prepare_corpus(config, BYTES, 8).fingerprints
    (tmp_path / "in" / "a.txt").unlink()
    write(tmp_path / "in" / "b.txt", TEXT * 2)
    with pytest.raises(UserError, match=r"a\.txt is gone; .*b\.txt is new"):
        prepare_corpus(config, BYTES, 8, unchanged=before)


def test_whatever_changes_the_tokens_is_noticed(tmp_path, tokenizer_specs):
    path = write(tmp_path / "a.jsonl", json_lines([{"messages": CHAT}]))
    other_template = Tokenizer(byte_definition(), {"chat_template": "{{ messages[0].content }}"})
    assert tokenizes(path) and not tokenizes(path)
    assert tokenizes(path, load_tokenizer(tokenizer_specs["bpe"]))
    assert tokenizes(path, mask_prompt=True)
    assert tokenizes(path, encoding="latin-1")
    assert tokenizes(path, other_template)


def test_the_tokenizer_saved_in_a_run_finds_the_same_entry(tokenizer, path, tmp_path):
    prepare_corpus(DataConfig([path]), tokenizer, 8).tokenizer.save(tmp_path / "run")
    assert not tokenizes(path, load_tokenizer(tmp_path / "run"))


def zero_half(file):
    content, status = file.read_bytes(), file.stat()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["codes", "bounds", "is_chat", "manifest.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 8), zero_half])
def test_a_damaged_entry_is_made_again(path, cache, name, damage):
    tokenizes(path)
    damage(next(cache.rglob(name)))
    assert read_documents(path) == read_documents(path, pack=False) == [TEXT]


def test_a_cache_that_cannot_be_written_is_done_without(path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("MLX_TRIPLE_CACHE", str(path / "cache"))  # not even root can make this
    assert len(prepare_corpus(DataConfig([path]), BYTES, 8).train) and not tokenizes(path)
    assert caplog.text.count("cannot be written") == 1


def test_an_entry_is_not_whole_until_the_end(path, cache, monkeypatch):
    def interrupt(done, total):
        assert not list(cache.rglob("manifest.json"))  # what SIGKILL would leave
        raise KeyboardInterrupt

    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1)
    tokenizes(path)
    write(path, TEXT[::-1])
    with pytest.raises(KeyboardInterrupt):
        load_stream(path, BYTES, progress=interrupt)
    assert not list(cache.rglob("codes"))
    assert read_documents(path) == [TEXT[::-1]]


def test_a_file_that_changes_while_it_is_read(path):
    with pytest.raises(UserError, match="changed while it was being read"):
        load_stream(path, BYTES, progress=lambda *_: write(path, "other"))
    assert read_documents(path) == ["other"]


def test_simultaneous_starts_tokenize_once(path):
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(tokenizes, [path] * 4)) == 1


def test_ids_above_sixteen_bits(tmp_path):
    model = {"type": "WordLevel", "unk_token": "0", "vocab": {str(n): n for n in range(70_000)}}
    tokenizer = Tokenizer({"model": model, "pre_tokenizer": {"type": "Whitespace"}}, {})
    stream = load_stream(write(tmp_path / "a.txt", "32768 69999"), tokenizer)
    assert ids_of(stream) == [70_000, 32768, 69999, 70_000]
    assert stream.read(0, 4)[1].tolist() == [False, True, True, True]
