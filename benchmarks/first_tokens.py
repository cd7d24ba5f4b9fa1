"""`generate`'s first 256 tokens in a new process, from an empty compiler cache on. The weights are random.

python -m benchmarks.first_tokens
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import hardware, publish_table, save_result

LATER_RUNS = 9
MAKE_RUN = (
    "import mlx_triple; from mlx_triple import runs; from mlx_triple.data.tokenizer import load_tokenizer; "
    "runs.save_model('run', mlx_triple.build_model('triple'), load_tokenizer('byte'))"
)
GENERATE = ("-m", "mlx_triple.cli", "generate", "run", "-p", "The", "--ignore-eos", "--json")


def python(folder: Path, *arguments: str) -> tuple[float, str]:
    """Seconds and output of a process that has `folder` for its working folder and all its caches."""
    caches = {
        "TMPDIR": folder,
        "MLX_CPU_CACHE_DIR": folder,
        "PYTHONPYCACHEPREFIX": folder / "bytecode",
    }
    environment = os.environ | {name: str(path) for name, path in caches.items()}
    environment["PYTHONDONTWRITEBYTECODE"] = ""
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, *arguments], cwd=folder, env=environment, stderr=subprocess.DEVNULL, text=True
    )
    return time.perf_counter() - start, output


def generate(folder: Path) -> dict:
    seconds, output = python(folder, *GENERATE)
    return {"seconds": seconds, "tokens_per_second": json.loads(output)["tokens_per_second"]}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        python(folder, "-c", MAKE_RUN)
        # Bytecode, as an install has it.
        python(folder, "-c", "import mlx_lm, mlx_triple.cli.main, mlx_triple.generation")
        first, second, *later = (generate(folder) for _ in range(2 + LATER_RUNS))

    median = {key: statistics.median(each[key] for each in later) for key in first}
    cases = {
        "A machine's first run, uncompiled": first,
        "Its second, which waits for the compiler": second,
        f"Later runs, median of {LATER_RUNS}": median,
    }
    rows = [(label, f"{c['seconds']:.2f}", f"{c['tokens_per_second']:,.0f}") for label, c in cases.items()]
    save_result("first_tokens", {"runs": cases})
    publish_table("generation.md", "first-tokens", [hardware(), "Seconds, start to exit", "Tokens/s"], rows)


if __name__ == "__main__":
    main()
