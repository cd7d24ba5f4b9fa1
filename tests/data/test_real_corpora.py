"""Each kind of tokenizer on a real corpus, from the command line to generated text."""

import math

import pytest

import mlx_triple
from mlx_triple.data.corpus import load_stream
from mlx_triple.data.tokenizer import load_tokenizer
from tests.data.support import ids_of

TINY = ("--d-model", 16, "--layers", 1, "--heads", 2, "--state-dim", 4, "--batch-size", 4, "--seq-len", 32)


@pytest.fixture
def train_and_generate(cli, tmp_path):
    def run(prompt, *options):
        out = tmp_path / "mon modèle"
        summary = cli(
            "train", *TINY, "--iters", 12, "--val-fraction", 0.002, "--out", out, "--json", *options
        ).json
        _, tokenizer = mlx_triple.load(out)
        assert summary["val_loss"] < math.log(tokenizer.vocab_size)
        result = cli("generate", out, "--prompt", prompt, "--max-tokens", 8, "--seed", 0, "--json").json
        assert result["tokens"] and result["text"]
        return tokenizer

    return run


def test_minimind_on_chinese(train_and_generate, shared_data):
    options = ("--data", shared_data / "chinese", "--tokenizer", shared_data / "minimind")
    tokenizer = train_and_generate("北京是", *options)
    assert tokenizer.vocab_size == 6400 and not tokenizer.chat


def test_a_trained_sentencepiece_on_gutenberg(train_and_generate, cli, shared_data, tmp_path):
    data = ("--data", shared_data / "gutenberg")
    assert cli("tokenizer", "train", *data, "--out", tmp_path / "books", "--vocab-size", 1000).code == 0
    assert train_and_generate("Call me", *data, "--tokenizer", tmp_path / "books").vocab_size == 1000


@pytest.mark.parametrize("name", ["chat-messages.jsonl", "prompt-completion-valid.jsonl"])
def test_bytes_on_chats(train_and_generate, shared_data, name):
    assert train_and_generate("Hello?", "--data", shared_data / "jsonl" / name, "--mask-prompt").chat


def test_a_book_as_downloaded_gets_the_ids_of_its_clean_text(shared_data):
    book, tokenizer = shared_data / "gutenberg" / "pg500.txt", load_tokenizer(shared_data / "minimind")
    clean = book.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    assert ids_of(load_stream(book, tokenizer)) == [1, *tokenizer.encode(clean), 2]
