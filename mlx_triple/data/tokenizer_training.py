"""Training a lossless SentencePiece tokenizer on a corpus."""

import heapq
import io
import os
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import sentencepiece

from ..errors import UserError
from ..support.storage import replacing
from .chat import Chat
from .config import DataConfig
from .readers import Progress, Reader
from .sentencepiece_model import convert
from .sources import empty_error, find_sources
from .tokenizer import Tokenizer
from .tokenizer_files import SENTENCEPIECE

ALGORITHMS = ("bpe", "unigram")
FIXED_PIECES = 260  # unknown, BOS, EOS, PAD and the 256 bytes
LARGEST_VOCABULARY = 1_000_000
# The trainer holds its text in memory several times over, so a large corpus is sampled.
SAMPLE_CHARACTERS = 20_000_000
# Up to 1,000 characters, ending before a space where there is one.
_PASSAGE = re.compile(r".{1,1000}\Z|.{0,999}[^ ](?= )|.{1,1000}", re.DOTALL)


class Trained(NamedTuple):
    tokenizer: Tokenizer
    sample_bytes: int
    bytes_per_token: float  # on the sample


def train_tokenizer(
    data: Sequence[str],
    out: str | Path,
    vocab_size: int = 4096,
    *,
    algorithm: str = "bpe",
    encoding: str = "utf-8",
    text_field: str | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Trained:
    """Write a tokenizer of at most `vocab_size` pieces to `out`: a new folder, or a new `.model` file."""
    out = Path(out).expanduser()
    if algorithm not in ALGORITHMS:
        raise UserError(f"--algorithm is one of {', '.join(ALGORITHMS)}, not {algorithm}")
    if not FIXED_PIECES < vocab_size <= LARGEST_VOCABULARY:
        raise UserError(
            f"--vocab-size must be above {FIXED_PIECES}, which the bytes and special tokens take, "
            f"and at most {LARGEST_VOCABULARY:,}"
        )
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UserError(f"{out} already exists; choose another --out")
    config = DataConfig(list(data), encoding=encoding)
    sources = find_sources(config.data, encoding, text_field=text_field)["train"]
    sample = _sample(Reader(sources), seed, progress)
    if not any(passage.strip() for passage in sample):
        raise empty_error(sources)

    model = _train(sample, vocab_size, algorithm)
    tokenizer = Tokenizer(*convert(model))
    path = out if out.suffix == ".model" else out / SENTENCEPIECE
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(model)
    if path != out:
        tokenizer.save(out)
    probe = sample[:: len(sample) // 1000 + 1]
    ratio = len("".join(probe).encode()) / sum(map(len, tokenizer.encode_batch(probe)))
    return Trained(tokenizer, sum(len(passage.encode()) for passage in sample), ratio)


def _passages(reader: Reader) -> Iterator[str]:
    for document in reader:
        blocks = [turn["content"] for turn in document.messages] if isinstance(document, Chat) else document
        for block in blocks:
            yield from _PASSAGE.findall(block)


def _sample(reader: Reader, seed: int, progress: Progress | None) -> list[str]:
    """A uniform sample of passages in one pass: those with the highest random keys that fit."""
    draw = random.Random(seed).random
    kept: list[tuple[float, str]] = []
    size = 0
    for count, passage in enumerate(_passages(reader)):
        heapq.heappush(kept, (draw(), passage))
        size += len(passage)
        while size > SAMPLE_CHARACTERS:
            size -= len(heapq.heappop(kept)[1])
        if progress and count % 1024 == 0:
            progress(reader.bytes_read, reader.total_bytes)
    if progress and kept:
        progress(reader.total_bytes, reader.total_bytes)
    return [passage for _, passage in kept]


def _without_rare_characters(sample: list[str], vocab_size: int) -> Iterator[str]:
    """The trainer gives nearly every character a piece, and Chinese alone has more than many vocabularies.

    So the sample is cut at the characters that would not fit in three quarters of it. Bytes spell those.
    """
    counts = Counter("".join(sample))
    del counts[" "]
    rare = counts.most_common()[(vocab_size - FIXED_PIECES) * 3 // 4 :]
    cuts = {ord(character): "\0" for character, _ in rare}
    parts = [part for passage in sample for part in passage.translate(cuts).split("\0") if part]
    return iter(parts or [" "])


def _train(sample: list[str], vocab_size: int, algorithm: str) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_without_rare_characters(sample, vocab_size),
        model_writer=model,
        model_type=algorithm,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=0.9999,
        # These four make it lossless: nothing is rewritten, and any character can be spelled in bytes.
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        byte_fallback=True,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        pad_id=3,
        num_threads=os.cpu_count() or 1,
        minloglevel=2,
    )
    return model.getvalue()
