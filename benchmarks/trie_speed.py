"""Time and memory of the trie statistics, and what decision-only training saves.

python -m benchmarks.trie_speed [--quick]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_triple
from benchmarks.common import data_dir, publish_table, save_result
from mlx_triple.data.corpus import load_stream
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import Recipe
from mlx_triple.trie.config import TrieConfig, resolve
from mlx_triple.trie.corpus_trie import CorpusTrie
from mlx_triple.trie.objective import TrieSource
from mlx_triple.trie.stats import analyse

DEPTH = 32


def time_command(path: Path, tokenizer: str, max_tokens: int | None) -> float:
    """Seconds from starting `trie stats` to its answer, with nothing tokenized in advance."""
    command = [sys.executable, "-m", "mlx_triple.cli", "trie", "stats", "--json", "--data", str(path)]
    command += ["--tokenizer", tokenizer, *(["--max-tokens", str(max_tokens)] if max_tokens else [])]
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        subprocess.run(
            command, check=True, capture_output=True, env={**os.environ, "MLX_TRIPLE_CACHE": cache}
        )
        return time.perf_counter() - started


def measure_stats(
    path: Path, repeats: int, spec: str = "byte", max_tokens: int | None = None
) -> dict[str, Any]:
    tokenizer = load_tokenizer(spec)
    stream = load_stream(path, tokenizer)
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        stats = analyse(stream, tokenizer, DEPTH, max_tokens=max_tokens)
        seconds.append(time.perf_counter() - started)
    # NumPy and the ctypes array that holds the suffixes both report to tracemalloc.
    tracemalloc.start()
    analyse(stream, tokenizer, DEPTH, max_tokens=max_tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "tokens": stats.tokens,
        "mean_d_split": stats.mean_d_split,
        "predicted_d_split": stats.predicted_d_split,
        "seconds": statistics.median(seconds),
        "command_seconds": statistics.median(time_command(path, spec, max_tokens) for _ in range(repeats)),
        "bytes_per_token": peak / stats.tokens,
    }


def measure_super_epoch(
    trie: CorpusTrie, arch: str, shape: dict[str, int], buffer: int | None
) -> dict[str, Any]:
    """The first super-epoch of a new run, so weighing the nodes and tracing each batch shape are included."""
    config, settings = resolve(TrieConfig("trie", entropy_weight=1.0, decision_buffer=buffer), {})
    mx.random.seed(0)
    model = mlx_triple.build_model(arch, vocab_size=len(trie.ids), **shape)
    started, started_cpu = time.perf_counter(), time.process_time()
    source = TrieSource(trie, config, model.config.vocab_size, settings["batch_size"], seed=0)
    recipe = Recipe(**settings, iters=source.steps_per_epoch, warmup=source.steps_per_epoch)
    tokens = sum(step.tokens for step in Trainer(model, recipe, source).run())
    return {
        "tokens": tokens,
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - started_cpu,
    }


def stats_table(stats: dict[str, dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    columns = [
        "Corpus",
        "Tokens",
        "Mean d_split",
        "Predicted d_split",
        "Analysis (s)",
        "Command (s)",
        "Memory, bytes a token",
    ]
    figures = ["mean_d_split", "predicted_d_split", "seconds", "command_seconds"]
    return columns, [
        [
            name,
            f"{row['tokens']:,}",
            *(f"{row[figure]:.2f}" for figure in figures),
            f"{row['bytes_per_token']:.1f}",
        ]
        for name, row in stats.items()
    ]


def training_table(training: dict[str, dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    full = training["all events"]["seconds"]
    return ["Training", "Tokens computed", "Super-epoch (s)", "Speed-up"], [
        [name, f"{row['tokens']:,}", f"{row['seconds']:.1f}", f"{full / row['seconds']:.2f}×"]
        for name, row in training.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one repeat and a short text; keep nothing")
    quick = parser.parse_args().quick
    repeats = 1 if quick else 5
    shakespeare, books = data_dir() / "tinyshakespeare" / "input.txt", data_dir() / "gutenberg"
    whole = measure_stats(books, repeats)
    tenth = measure_stats(books, repeats, max_tokens=whole["tokens"] // 10)
    stats = {
        "Tiny Shakespeare": measure_stats(shakespeare, repeats),
        "Gutenberg, first tenth": tenth,
        "Gutenberg, nine books": whole,
        "Gutenberg, MiniMind tokens": measure_stats(books, repeats, str(data_dir() / "minimind")),
    }

    characters = np.fromfile(shakespeare, np.uint8, 30_000 if quick else -1)
    trie = CorpusTrie([np.unique(characters, return_inverse=True)[1]], DEPTH)
    shape = {"d_model": 16, "layers": 1, "heads": 2}
    # Decisions go first, and so also pay for whatever MLX compiles once for a process.
    buffers = {"decisions only, buffer 0": 0, "all events": None}
    training = {
        name: measure_super_epoch(trie, "transformer-modern", shape, b) for name, b in buffers.items()
    }

    tables = {
        "trie-stats-speed": stats_table(stats),
        "trie-training-speed": training_table(training),
    }
    if quick:
        for columns, rows in tables.values():
            print("\n".join(" | ".join(line) for line in [columns, *rows]), end="\n\n")
        return
    save_result("trie_speed", {"stats": stats, "model": shape, "training": training})
    for name, table in tables.items():
        publish_table("trie.md", name, *table)


if __name__ == "__main__":
    main()
