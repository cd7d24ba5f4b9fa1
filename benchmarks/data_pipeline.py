"""How quickly, and in how much memory, a 1 GB JSON Lines corpus becomes batches.

The corpus is about a hundred copies of the same rows, which is the most work for the check for repeats.

python -m benchmarks.data_pipeline [--quick]
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tokenizers

import mlx_triple
from benchmarks.common import data_dir, publish_table, save_result
from mlx_triple.data.batches import WindowSource
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import Corpus, load_stream, prepare_corpus
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import make_recipe

MB = 1_000_000
ARCH = "triple"
RECIPE = make_recipe(ARCH)
SECOND_START = """
import sys
from mlx_triple.data.batches import WindowSource
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.tokenizer import load_tokenizer
config, tokenizer = DataConfig(sys.argv[1]), load_tokenizer(sys.argv[2])
corpus = prepare_corpus(config, tokenizer, 128, lambda *_: sys.exit("not cached"))
WindowSource(corpus.train, 16, 128).step(0)
"""


def paragraphs() -> list[str]:
    """English books and articles, and Chinese articles: about 9 MB."""
    texts = []
    for book in sorted((data_dir() / "gutenberg").glob("*.txt")):
        texts += book.read_text(encoding="utf-8-sig").split("\n\n")
    for split in sorted((data_dir() / "wikitext-2-raw").glob("*.raw")):
        texts += split.read_text(encoding="utf-8").split("\n")
    for rows in (data_dir() / "chinese").glob("*.jsonl"):
        texts += [json.loads(line)["text"] for line in rows.read_bytes().splitlines()]
    return [text for text in texts if text.strip()]


def write_corpus(path: Path, texts: list[str], size: int) -> int:
    """Repeat the rows until the file has `size` bytes, and return the bytes of text in it."""
    rows = [
        (json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n", len(text.encode()))
        for text in texts
    ]
    written = text_bytes = 0
    with path.open("wb") as file:
        for row, length in itertools.cycle(rows):
            written, text_bytes = written + file.write(row), text_bytes + length
            if written >= size:
                break
    return text_bytes


def library_speed(folder: Path, texts: list[str]) -> float:
    """Bytes a second of the library's fastest batch call on strings in memory, at its best batch size."""
    engine = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    seconds = []
    for rows in (1000, 4000, 1000, 4000):
        start = time.perf_counter()
        for first in range(0, len(texts), rows):
            engine.encode_batch_fast(texts[first : first + rows], add_special_tokens=False)
        seconds.append(time.perf_counter() - start)
    return sum(len(text.encode()) for text in texts) / min(seconds)


def prepare(path: Path, tokenizer: str) -> Corpus:
    return prepare_corpus(DataConfig([str(path)]), load_tokenizer(tokenizer), RECIPE.seq_len)


def first_start(path: Path, tokenizer: str) -> dict[str, float]:
    """Runs in a process of its own, so that the peak is that of preparing alone."""
    start = time.perf_counter()
    tokens = len(load_stream(path, load_tokenizer(tokenizer)))
    tokenized = time.perf_counter()
    corpus = prepare(path, tokenizer)
    seconds = {"seconds": time.perf_counter() - start, "tokenizing_seconds": tokenized - start}
    assert corpus.split and len(corpus.val), "the copies must leave text to validate on"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {**seconds, "peak_memory_bytes": peak, "tokens": tokens}


def second_start(path: Path, tokenizer: str) -> float:
    """Seconds from launching Python to holding the first batch."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", SECOND_START, path, tokenizer], check=True)
    return time.perf_counter() - start


def batching(path: Path, tokenizer: str, steps: int) -> dict[str, float]:
    """Seconds to build a batch, and for a whole training step of the default model."""
    corpus = prepare(path, tokenizer)
    source = WindowSource(corpus.train, RECIPE.batch_size, RECIPE.seq_len)
    start = time.perf_counter()
    for index in range(steps, steps + 200):  # rows that no step has touched
        source.step(index)
    batch_seconds = (time.perf_counter() - start) / 200
    model = mlx_triple.build_model(ARCH, vocab_size=corpus.tokenizer.vocab_size)
    results = list(Trainer(model, RECIPE, source).run(steps))[2:]  # the first ones compile
    return {"batch_seconds": batch_seconds, "step_seconds": statistics.median(r.seconds for r in results)}


def measure(path: Path, text_bytes: int, folder: Path, texts: list[str], steps: int) -> dict[str, Any]:
    before = library_speed(folder, texts)
    # A child of the fork server starts small; a spawned one would inherit this process's peak on Linux.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        first = pool.submit(first_start, path, str(folder)).result()
    return {
        **first,
        "bytes_per_second": text_bytes / first["tokenizing_seconds"],
        "library_bytes_per_second": (before + library_speed(folder, texts)) / 2,
        "second_start_seconds": second_start(path, str(folder)),
        **batching(path, str(folder), steps),
    }


def table(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    measures = [
        ("Tokens, millions", "", lambda r: f"{r['tokens'] / MB:,.0f}"),
        ("First start, s", "", lambda r: f"{r['seconds']:.1f}"),
        (
            "Of that, the check for repeats, s",
            "under 60",
            lambda r: f"{r['seconds'] - r['tokenizing_seconds']:.1f}",
        ),
        ("Peak memory, MB", "under 1,000", lambda r: f"{r['peak_memory_bytes'] / MB:.0f}"),
        ("Text tokenized, MB/s", "", lambda r: f"{r['bytes_per_second'] / MB:.1f}"),
        ("The library alone, MB/s", "", lambda r: f"{r['library_bytes_per_second'] / MB:.1f}"),
        ("Ratio", "80% or more", lambda r: f"{r['bytes_per_second'] / r['library_bytes_per_second']:.0%}"),
        ("Second start, s", "under 3", lambda r: f"{r['second_start_seconds']:.2f}"),
        ("Building a batch, ms", "", lambda r: f"{r['batch_seconds'] * 1000:.2f}"),
        (
            "Its share of a training step",
            "under 3%",
            lambda r: f"{r['batch_seconds'] / r['step_seconds']:.2%}",
        ),
    ]
    return [[name, *map(show, results.values()), aim] for name, aim, show in measures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="27 MB, and nothing is saved")
    quick = parser.parse_args().quick
    size, texts, results = (27 if quick else 1000) * MB, paragraphs(), {}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["MLX_TRIPLE_CACHE"] = str(scratch / "cache")
        text_bytes = write_corpus(scratch / "corpus.jsonl", texts, size)
        for name, spec in {"minimind": data_dir() / "minimind", "byte": "byte"}.items():
            load_tokenizer(spec).save(scratch / name)
            sample = texts[:: 3 if quick else 1]
            results[name] = measure(
                scratch / "corpus.jsonl", text_bytes, scratch / name, sample, 4 if quick else 12
            )
    if quick:
        print("\n".join(" | ".join(row) for row in table(results)))
        return
    saved = save_result(
        "data_pipeline", {"file_bytes": size, "text_bytes": text_bytes, "tokenizers": results}
    )
    title = json.loads(saved.read_text())["hardware"]
    publish_table(
        "data.md", "data-pipeline", [title, *(f"`{name}`" for name in results), "Aim"], table(results)
    )


if __name__ == "__main__":
    main()
