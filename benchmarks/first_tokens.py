"""`generate`'s first 256 tokens in a new process, beside the first release, from an empty compiler cache on.

    python -m benchmarks.first_tokens

The release comes from this clone's history. Each version runs its own default model with random weights.
"""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from benchmarks.common import hardware, publish_table, save_result

RELEASE = "31184f0"
ROOT = Path(__file__).parents[1]
PARTS = ("mlx_triple", "cli", "metal_kernels")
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
        "PYTHONPYCACHEPREFIX": folder.parent / "bytecode",
    }
    environment = os.environ | {name: str(path) for name, path in caches.items()}
    environment["PYTHONDONTWRITEBYTECODE"] = ""
    start = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, *arguments], cwd=folder, env=environment, stderr=subprocess.DEVNULL, text=True
    )
    return time.perf_counter() - start, output


def unpack_release(folder: Path) -> None:
    """Python finds a package in the working folder before the installed one."""
    archive = subprocess.check_output(["git", "archive", RELEASE, *PARTS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for part in PARTS[1:]:
        (folder / part).rename(folder / PARTS[0] / part)


def generate(folder: Path) -> dict:
    seconds, output = python(folder, *GENERATE)
    return {"seconds": seconds, "tokens_per_second": json.loads(output)["tokens_per_second"]}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"release": Path(scratch, "release"), "now": Path(scratch, "now")}
        for folder in folders.values():
            folder.mkdir()
        unpack_release(folders["release"])
        for folder in folders.values():
            python(folder, "-c", MAKE_RUN)
            # Bytecode, as an install has it.
            python(folder, "-c", "import mlx_lm, mlx_triple.cli.main, mlx_triple.generation")
        rounds = [{name: generate(folder) for name, folder in folders.items()} for _ in range(2 + LATER_RUNS)]
        help_seconds = min(python(folders["now"], "-m", "mlx_triple.cli", "--help")[0] for _ in range(3))

    later = {
        name: {key: statistics.median(each[name][key] for each in rounds[2:]) for key in rounds[0][name]}
        for name in folders
    }
    cases = {"first on a machine": rounds[0], "second": rounds[1], f"later, median of {LATER_RUNS}": later}
    rows = [
        (
            label,
            *(f"{case[name]['seconds']:.2f}" for name in folders),
            *(f"{case[name]['tokens_per_second']:,.0f}" for name in folders),
        )
        for label, case in cases.items()
    ]
    save_result("first_tokens", {"release": RELEASE, "runs": cases, "help_seconds": help_seconds})
    columns = [hardware(), "Command, s: 0.1.0", "now", "Tokens/s: 0.1.0", "now"]
    publish_table("generation.md", "first-tokens", columns, rows)


if __name__ == "__main__":
    main()
