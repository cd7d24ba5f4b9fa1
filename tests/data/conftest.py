import pytest
import sentencepiece

from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.data.tokenizer_training import train_tokenizer
from tests.data.support import prose, write


@pytest.fixture(scope="session")
def tokenizer_specs(tmp_path_factory):
    """Our two trained kinds, and SentencePiece models with the settings that others use."""
    folder = tmp_path_factory.mktemp("tokenizers")
    text = write(folder / "text.txt", prose(4000))
    specs = {"byte": "byte"}
    for algorithm in ("bpe", "unigram"):
        specs[algorithm] = folder / f"{algorithm}.model"
        train_tokenizer([text], specs[algorithm], 360, algorithm=algorithm)
    llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    foreign = {"stock": {}, "llama": {**llama, "model_type": "bpe", "user_defined_symbols": ["1234"]}}
    for name, options in foreign.items():
        sentencepiece.SentencePieceTrainer.train(
            input=text,
            model_prefix=folder / name,
            vocab_size=360,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
        specs[name] = folder / f"{name}.model"
    return specs


@pytest.fixture(scope="session", params=["byte", "minimind", "bpe", "unigram", "llama", "stock"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer(request, kind, tokenizer_specs):
    if kind == "minimind":
        return load_tokenizer(request.getfixturevalue("shared_data") / "minimind")
    return load_tokenizer(tokenizer_specs[kind])
