"""Each command from start to exit, on a small and a large input."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from .settings import Settings, progress

# {text} is an input file, {run} a trained run and {out} a new folder.
COMMANDS = (
    "--help",
    "doctor",
    "train --data {text} --out {out} --size tiny --iters 20",
    "info {run}",
    "eval {run} --data {text}",
    "generate {run} --prompt-file {text} --max-tokens 100 --ignore-eos",
    "tokenizer train --data {text} --out {out} --vocab-size 512",
    "trie stats --data {text} --depth 16",
    "recall --seeds 7 --iters 5 --eval-samples 64",
    "profile --seq-lens 64",
)
# The small input's bytes, and the large one's share of the settings' large size. A command that runs the
# model over every byte gets less than one that only tokenizes it.
INPUTS = {
    "train": (20_000, 1),
    "eval": (2_000, 0.01),
    "generate": (20, 0.005),
    "tokenizer": (20_000, 0.1),
    "trie": (20_000, 0.1),
}


def write_text(path: Path, size: int) -> None:
    """About `size` bytes of the Python reference's words in a seeded order, which needs no corpus."""
    words = np.array(" ".join(topics.values()).encode("ascii", "ignore").split(), dtype=object)
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < size:
            lines = b"".join(b" ".join(line) + b"\n" for line in rng.choice(words, (10_000, 12)))
            file.write(lines[: size - file.tell()])


def _seconds(template: str, folder: Path, **paths: Path) -> float:
    paths = {"run": folder / "run", "out": Path(tempfile.mkdtemp(dir=folder)) / "out", **paths}
    command = [
        sys.executable,
        "-m",
        "mlx_triple.cli",
        *(word.format(**paths) for word in shlex.split(template)),
    ]
    environment = {**os.environ, "MLX_TRIPLE_CACHE": str(folder / "cache")}
    started = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"`mlx-triple {template}` failed:\n{done.stderr[-2000:]}")
    return time.perf_counter() - started


def run(settings: Settings) -> dict[str, Any]:
    sizes: dict[str, list[int | None]] = {
        name: [small, int(share * settings.large_input_bytes)] for name, (small, share) in INPUTS.items()
    }
    cases = [(template, size) for template in COMMANDS for size in sizes.get(template.split()[0], [None])]
    seconds: dict[tuple[str, int | None], list[float]] = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = {size: folder / f"{size}.txt" for _, size in cases if size}
        for length, path in texts.items():
            write_text(path, length)
        _seconds("train --out {run} --size tiny --iters 1", folder)
        for _ in range(settings.command_repeats):
            for template, size in seconds:
                progress(f"commands: {template}" + (f", {size:,} bytes" if size else ""))
                seconds[template, size].append(
                    _seconds(template, folder, **({"text": texts[size]} if size else {}))
                )
    rows = [
        {
            "command": template.format(text="FILE", out="DIR", run="RUN"),
            "input_bytes": size,
            "first_seconds": times[0],
            "median_seconds": statistics.median(times),
            "spread": (max(times) - min(times)) / statistics.median(times),
        }
        for (template, size), times in seconds.items()
    ]
    return {"repeats": settings.command_repeats, "rows": rows}
