"""Memory and time per token of `triple` over a very long prompt and continuation, and start-up times.

    python -m benchmarks.long_generation [--quick]

The weights are random: no operation's cost depends on their values.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pydoc_data.topics import topics

import mlx.core as mx
import psutil

import mlx_triple
from benchmarks.common import hardware, publish_table, save_result
from mlx_triple import runs
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.generation import complete
from mlx_triple.generation.step import COMPILE_AFTER

PAGE = "generation.md"
PARTS = 4


def prefill(model, tokenizer, prompt: list[int]) -> dict:
    mx.reset_peak_memory()
    result = complete(model, tokenizer, prompt, max_tokens=1, temp=0)
    return {
        "tokens": len(prompt),
        "ms_per_token": 1e3 / result.prompt_tokens_per_second,
        "peak_bytes": result.peak_memory_bytes,
        "resident_bytes": psutil.Process().memory_info().rss,
    }


def decode(model, tokenizer, prompt: list[int], count: int) -> list[dict]:
    """One generation, cut into the tokens before the step is compiled and `PARTS` equal parts of the rest."""
    bounds = [1, *(COMPILE_AFTER + (count - COMPILE_AFTER) * part // PARTS for part in range(PARTS + 1))]
    marks, drawn = [], 0

    def mark(_sample: int, _token: int) -> None:
        nonlocal drawn
        drawn += 1
        if drawn in bounds:
            marks.append(
                (drawn, time.perf_counter(), mx.get_peak_memory(), psutil.Process().memory_info().rss)
            )
            mx.reset_peak_memory()

    complete(model, tokenizer, prompt, max_tokens=count, ignore_eos=True, seed=0, on_token=mark)
    return [
        {
            "first": first + 1,
            "last": last,
            "ms_per_token": 1e3 * (end - start) / (last - first),
            "peak_bytes": peak,
            "resident_bytes": resident,
        }
        for (first, start, *_), (last, end, peak, resident) in pairwise(marks)
    ]


def command_seconds(arguments: list[str], repeats: int) -> float:
    """The median wall time of a new process, after one that compiles bytecode as installing would."""
    command, seconds = [sys.executable, "-m", "mlx_triple.cli", *arguments], []
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(repeats + 1):
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, env=environment)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run that publishes nothing")
    quick = parser.parse_args().quick
    lengths, count, repeats = ((5_000, 10_000), 2_000, 1) if quick else ((5_000, 25_000, 100_000), 20_000, 9)

    mx.random.seed(0)
    model, tokenizer = mlx_triple.build_model("triple"), load_tokenizer("byte")
    prompt = tokenizer.encode_prompt("".join(topics.values()))[: lengths[-1]]
    # Builds every kernel, so that no timed part holds a compiler's run.
    complete(model, tokenizer, prompt[: lengths[0]], max_tokens=COMPILE_AFTER + 8, ignore_eos=True, seed=0)

    result = {
        "config": model.config.to_dict(),
        "prefill": [prefill(model, tokenizer, prompt[:length]) for length in lengths],
        "decode": decode(model, tokenizer, prompt, count),
    }
    with tempfile.TemporaryDirectory() as run:
        runs.save_model(run, model, tokenizer)
        result["seconds"] = {
            "--help": command_seconds(["--help"], repeats),
            "generate RUN, 256 tokens": command_seconds(
                ["generate", run, "-p", "The", "--ignore-eos"], repeats
            ),
        }

    labelled = [(f"prefill of {row['tokens']:,}", row) for row in result["prefill"]]
    labelled += [(f"then tokens {row['first']:,} to {row['last']:,}", row) for row in result["decode"]]
    rows = [
        (
            label,
            f"{row['ms_per_token']:.3f}",
            f"{row['peak_bytes'] / 1e6:.2f}",
            f"{row['resident_bytes'] / 1e6:.0f}",
        )
        for label, row in labelled
    ]
    starts = [(f"`mlx-triple {name}`", f"{seconds:.2f}") for name, seconds in result["seconds"].items()]
    if quick:
        print(*rows, *starts, sep="\n")
        return
    save_result("long_generation", result)
    publish_table(PAGE, "long-generation", [hardware(), "ms a token", "MLX peak, MB", "Process, MB"], rows)
    publish_table(PAGE, "start-up", ["Command", "Seconds"], starts)


if __name__ == "__main__":
    main()
