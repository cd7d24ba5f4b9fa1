import functools

import pytest

from mlx_triple import runs
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.data.tokenizer_training import train_tokenizer
from tests.generation.support import TEXT, lively_model


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="session")
def tokenizer_named(request, tmp_path_factory, text_file):
    @functools.cache
    def load(name):
        if name == "minimind":
            return load_tokenizer(request.getfixturevalue("shared_data") / "minimind")
        if name == "sentencepiece":
            path = tmp_path_factory.mktemp("pieces") / "pieces.model"
            train_tokenizer([str(text_file)], path, 500)
            return load_tokenizer(path)
        return load_tokenizer(name)

    return load


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, tokenizer_named):
    """The folder of a `lively_model`, which tests share and must not change."""

    @functools.cache
    def make(arch="triple", tokenizer="byte", chat=False):
        folder = tmp_path_factory.mktemp("runs") / "my run é"
        kept = tokenizer_named(tokenizer).with_chat(chat)
        runs.save_model(folder, lively_model(arch, kept), kept, seq_len=32)
        return folder

    return make
