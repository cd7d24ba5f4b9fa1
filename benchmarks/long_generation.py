"""Memory and time per token of `triple` over a very long prompt and continuation.

    python -m benchmarks.long_generation [--quick]

The weights are random: no operation's cost depends on their values.
"""

import argparse
import time
from itertools import pairwise
from pydoc_data.topics import topics

import mlx.core as mx
import psutil

import mlx_triple
from benchmarks.common import hardware, publish_table, save_result
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.generation import complete
from mlx_triple.generation.step import EAGER_STEPS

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
    """One generation, cut into `PARTS` equal parts."""
    bounds = [1, *(count * part // PARTS for part in range(1, PARTS + 1))]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run that publishes nothing")
    quick = parser.parse_args().quick
    lengths, count = ((5_000, 10_000), 2_000) if quick else ((5_000, 25_000, 100_000), 20_000)

    mx.random.seed(0)
    model, tokenizer = mlx_triple.build_model("triple"), load_tokenizer("byte")
    prompt = tokenizer.encode_prompt("".join(topics.values()))[: lengths[-1]]
    # Builds every kernel, so that no timed part holds a compiler's run.
    complete(model, tokenizer, prompt[: lengths[0]], max_tokens=EAGER_STEPS + 8, ignore_eos=True, seed=0)

    result = {
        "config": model.config.to_dict(),
        "prefill": [prefill(model, tokenizer, prompt[:length]) for length in lengths],
        "decode": decode(model, tokenizer, prompt, count),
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
    if quick:
        print(*rows, sep="\n")
        return
    save_result("long_generation", result)
    publish_table(PAGE, "long-generation", [hardware(), "ms a token", "MLX peak, MB", "Process, MB"], rows)


if __name__ == "__main__":
    main()
