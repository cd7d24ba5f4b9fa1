import logging

import pytest

from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.sources import exists, find_sources
from mlx_triple.errors import UserError
from tests.data.support import BYTES, documents_of, json_lines, read_documents, write

PICTURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "mlx_triple")
    return caplog


def fill(folder, names):
    """Files that each hold their own name."""
    for name in names:
        write(folder / name, name)
    return folder


def chosen(folder, entry=None, **options):
    found = find_sources([entry or folder], **options)
    return [[str(source.path.relative_to(folder)) for source in sources] for sources in found.values()]


def test_a_folder_gives_its_texts_in_order_and_nothing_else(tmp_path):
    kept = ["Makefile", "a.md", "b/the-train.txt", "c.org", "d.tex", "driving test.txt", "train.md"]
    others = ["README.md", ".hidden.txt", "._c.txt", ".git/x.txt", "info.json"]
    fill(tmp_path, [*kept, *others, "runs/a/metrics.jsonl", "runs/a/model.safetensors"])
    write(tmp_path / "photo.png", PICTURE)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to(tmp_path / "nothing")
    assert read_documents(tmp_path) == read_documents(tmp_path, tmp_path / "a.md") == kept


def test_rows_under_any_name_are_rows_unless_they_belong_to_a_program(tmp_path):
    rows = json_lines([{"content": "one", "meta": {"note": "Taken from the web"}}, {"content": "two"}])
    write(tmp_path / "part-00000", rows)
    assert read_documents(tmp_path) == read_documents(tmp_path / "part-00000") == ["one", "two"]
    write(tmp_path / "a.py", "pass\n" * 99)
    assert read_documents(tmp_path) == ["pass\n" * 99, rows]


def test_json_in_a_folder_is_read_if_it_is_rows(tmp_path):
    write(tmp_path / "a.json", '[\n {"text": "array"}\n]')
    write(tmp_path / "b.json", json_lines([{"story": "lines"}] * 2))
    write(tmp_path / "info.json", '{"description": "About these stories"}')
    write(tmp_path / "notes.txt", '{"a": 1} is JSON\n')
    assert read_documents(tmp_path) == ["array", "lines", "lines", '{"a": 1} is JSON\n']


def test_an_index_beside_the_texts_is_left_out(tmp_path):
    write(tmp_path / "book.txt", "word " * 99)
    write(tmp_path / "index.csv", "title,about\nThe long book,A tale of words\n")
    write(tmp_path / "more.csv", "id,Text\n1,more\n")
    assert chosen(tmp_path) == [["book.txt", "more.csv"], []]
    assert chosen(tmp_path, text_field="about") == [["book.txt", "index.csv"], []]


def test_the_pages_of_a_manual_are_no_splits(tmp_path):
    pages = ["data.md", "evaluation.md", "install.md", "models.md", "training.md"]
    assert chosen(fill(tmp_path, pages)) == [pages, []]


def test_a_data_file_that_cannot_be_read_is_never_passed_over(tmp_path):
    write(fill(tmp_path, ["a.txt"]) / "b.txt", b"caf\xe9")
    with pytest.raises(UserError, match=r"b\.txt, line 1: not valid utf-8"):
        read_documents(tmp_path)


def test_source_code_has_no_splits_and_leaves_out_what_git_ignores(tmp_path, notices):
    source = tmp_path / "src"
    kept = ["eval.py", "lib/keep.gen.py", "model.py", "test/cases.txt", "test/test_a.py", "train.py"]
    fill(source, [*kept, "a.gen.py", "build/b.py", "lib/b.gen.py", "lib/old.py", "a.csv"])
    write(tmp_path / ".git" / "HEAD", "")
    write(tmp_path / ".gitignore", "old.py\n*.txt\n")
    write(source / ".gitignore", "\ufeff*.gen.py\r\n/build/\r\n")
    write(source / "lib" / ".gitignore", "!keep.gen.py\n!\nbroken\\\n")
    for number in range(15):
        write(source / f"{number}.{'png' if number % 3 else 'ico'}", PICTURE)
    assert chosen(source) == [kept, []]
    assert (
        "left out 10 .png, 5 .ico (not utf-8 text); a.csv (tables beside the text); "
        "a.gen.py, build, lib/b.gen.py, lib/old.py (ignored by git)."
    ) in notices.text


def test_a_folder_that_git_ignores_whole_is_still_read(tmp_path):
    write(fill(tmp_path, ["a.txt"]) / ".gitignore", "*\n")
    assert read_documents(tmp_path) == ["a.txt"]


def test_globs(tmp_path, monkeypatch):
    monkeypatch.chdir(
        fill(tmp_path / "in [1]", ["src/b.py", "src/a.py", "src/c/d.py", "src/e.txt", "f[1].txt"])
    )
    [saved] = DataConfig(["src/*.py"]).resolved().data
    assert read_documents("src/*.py") == read_documents(saved) == ["src/a.py", "src/b.py"]
    assert read_documents("**/*.py") == ["src/a.py", "src/b.py", "src/c/d.py"]
    assert read_documents("f[1].txt") == ["f[1].txt"]
    assert exists(saved) and not exists("src/*.rs")
    with pytest.raises(UserError, match=r"no file matches src/\*\.rs"):
        read_documents("src/*.rs")


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("corpus.txt", "valid.txt", "test.txt"),
        ("book.txt", "my_validation.txt", "Test.txt"),
        ("train.txt", "dev.txt", "test.txt"),
        ("TRAIN.txt", "EVAL.txt", "vocab.txt"),
        ("Stories-train.txt", "Stories-valid.txt", "Stories-test.txt"),
        ("Stories.txt", "Stories dev.txt", "StoriesTest.txt"),
        ("training.txt", "validation.txt", "testing.txt"),
        ("train_data.txt", "val_data.txt", "test_data.txt"),
        ("train_big.txt", "valid_small.txt", "test_other.txt"),
        ("trainset.txt", "held-out.txt", "testset.txt"),
        ("train_sft.txt.gz", "eval_sft.txt", "test_sft.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("ptb.train", "ptb.dev", "ptb.test"),
        ("train-00000-of-00001.txt", "validation-00000-of-00001.txt", "test-00000-of-00001.txt"),
        ("data/train-0-of-2-1fa9c2e07b3d44aa.txt", "data/dev-0-of-1-9be0d1c3a7f25e68.txt", "data/test-0.txt"),
        ("train/a.txt", "val/a.txt", "test/a.txt"),
        ("train/a.py", "val/a.py", "test/a.py"),
    ],
    ids=lambda names: names[1],
)
def test_a_folder_with_splits(tmp_path, names):
    for name in names:
        write(tmp_path / name, "text")
    assert chosen(tmp_path) == chosen(tmp_path, tmp_path / "*") == [[names[0]], [names[1]]]
    assert chosen(tmp_path, scoring=True) == [[], [names[1]]]


@pytest.mark.parametrize(("other", "scored"), [("train.txt", "test.txt"), ("test.txt", "valid.txt")])
def test_only_a_folders_held_out_part_is_scored(tmp_path, other, scored):
    fill(tmp_path / "splits", [other, scored])
    extra = write(tmp_path / "extra.txt", "extra")
    assert read_documents(tmp_path / "splits", extra, split="valid") == [scored, "extra"]
    corpus = prepare_corpus(DataConfig([extra], val_data=[tmp_path / "splits"]), BYTES, 4)
    assert documents_of(corpus.val) == [scored]


def test_held_out_files_are_trained_on_only_by_name_or_for_lack_of_others(tmp_path, notices):
    fill(tmp_path, ["valid.txt", "test.txt"])
    assert chosen(tmp_path) == [["test.txt"], ["valid.txt"]] and "has no training split" in notices.text
    fill(tmp_path, ["train.txt"])
    assert read_documents(tmp_path / "train.txt", tmp_path / "valid.txt") == ["train.txt", "valid.txt"]
    assert "Training on valid.txt (named like held-out data) too" in notices.text


def test_the_built_in_text_needs_no_writable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_TRIPLE_CACHE", str(write(tmp_path / "a file", "") / "cache"))
    [source] = find_sources([])["train"]
    assert "assert" in source.path.read_text()


def test_an_escape_code_in_a_files_name_does_not_reach_the_terminal(tmp_path, cli):
    write(tmp_path / "in" / "a\x1b[2J.png", PICTURE)
    write(tmp_path / "in" / "b\x1b[2J.txt", PICTURE)
    result = cli("tokenizer", "train", "--data", tmp_path / "in", "--out", tmp_path / "out")
    assert "[2J.png" in result.err and "[2J.txt" in result.err and "\x1b" not in result.err
