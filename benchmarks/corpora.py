"""The corpora of the quality and reproduction benchmarks, as training and validation streams."""

import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_triple.data.corpus import load_stream
from mlx_triple.data.readers import Reader
from mlx_triple.data.sources import Source, find_sources
from mlx_triple.data.stream import TokenStream
from mlx_triple.data.tokenizer import load_tokenizer

from .common import data_dir

BYTES = load_tokenizer("byte")


class Split(NamedTuple):
    train: TokenStream
    val: TokenStream
    vocab_size: int


def _bytes(train: np.ndarray, val: np.ndarray) -> Split:
    return Split(
        *(TokenStream.from_tokens(ids, BYTES.byte_lengths) for ids in (train, val)), BYTES.vocab_size
    )


def _texts(sources: list[Source]) -> Iterator[str]:
    return ("".join(document) for document in Reader(sources))


def shakespeare_bytes(tuning: bool = False) -> list[np.ndarray]:
    """nanoGPT's split. Tuning leaves the last tenth out, and scores the 51,200 bytes before it."""
    text = np.fromfile(data_dir() / "tinyshakespeare" / "input.txt", np.uint8)
    parts = np.split(text, [int(0.9 * len(text))])
    return np.split(parts[0], [-51_201]) if tuning else parts


@functools.cache
def shakespeare(tuning: bool = False) -> Split:
    return _bytes(*shakespeare_bytes(tuning))


@functools.cache
def raw(folder: str, train: str, val: str) -> Split:
    """Two files, byte for byte."""
    return _bytes(*(np.fromfile(data_dir() / folder / name, np.uint8) for name in (train, val)))


@functools.cache
def wikitext(full: bool = False) -> Split:
    """The paper's form: lines stripped, empty ones dropped. The stand-in trains on the test split."""
    if full:
        splits = list(find_sources(["wikitext-2"]).values())
    else:
        files = (data_dir() / "wikitext-2-raw" / f"wiki.{name}.raw" for name in ("test", "valid"))
        splits = [[Source(file.name, file, "text")] for file in files]

    def encode(sources: list[Source]) -> np.ndarray:
        lines = filter(None, map(str.strip, "".join(_texts(sources)).split("\n")))
        return np.array([BYTES.bos_id, *BYTES.encode("\n".join(lines)), BYTES.eos_id])

    return _bytes(*map(encode, splits))


@functools.cache
def minimind(full: bool = False, pack: bool = False) -> Split:
    """MiniMind's tokenizer, with every 20th row held out. The stand-in is Chinese Wikipedia paragraphs."""
    tokenizer = load_tokenizer("minimind" if full else str(data_dir() / "minimind"))
    sources = find_sources(["minimind" if full else data_dir() / "chinese"])["train"]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("train.jsonl", "val.jsonl")]
        with paths[0].open("w") as train, paths[1].open("w") as val:
            for row, text in enumerate(_texts(sources)):
                print(json.dumps({"text": text}), file=train if row % 20 else val)
        return Split(*(load_stream(path, tokenizer, pack=pack) for path in paths), tokenizer.vocab_size)
