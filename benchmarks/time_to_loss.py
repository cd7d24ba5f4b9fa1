"""The wall time that `mlx-triple train` takes to reach nanoGPT's laptop loss on Tiny Shakespeare.

python -m benchmarks.time_to_loss
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from .common import hardware, publish_table, save_result
from .corpora import shakespeare_bytes

LOSS = 1.88
AIM_SECONDS = 12
FLAGS = (
    "--layers",
    "2",
    "--learning-rate",
    "0.015",
    "--beta1",
    "0.7",
    "--no-phrase-lookup",
    "--steps-per-eval",
    "0",
)
SEEDS = (0, 1, 2)
STEPS = (175, 200, 225, 250, 300, 400)


def train(folder: Path, seed: int, steps: int, cold: bool = False) -> dict[str, Any]:
    """A `cold` run finds neither compiled kernels nor tokenized text."""
    files = ["--data", folder / "train.txt", "--val-data", folder / "val.txt"]
    scratch = tempfile.mkdtemp(dir=folder)
    command = [
        sys.executable,
        "-m",
        "mlx_triple.cli",
        "train",
        *files,
        *FLAGS,
        "--out",
        f"{scratch}/run",
        "--json",
    ]
    caches = {"MLX_TRIPLE_CACHE": scratch, "TMPDIR": scratch} if cold else {}
    started = time.perf_counter()
    done = subprocess.run(
        [*command, f"--seed={seed}", f"--iters={steps}"],
        env=os.environ | caches,
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    summary = json.loads(done.stdout)
    kept = {name: summary[name] for name in ("val_loss", "parameters", "backend")}
    row = {
        "seed": seed,
        "steps": steps,
        "cold": cold,
        "seconds": seconds,
        "training_seconds": summary["seconds"],
    }
    print(row | kept, file=sys.stderr)
    return row | kept


def main() -> None:
    tried, rows = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in zip(("train.txt", "val.txt"), shakespeare_bytes(), strict=True):
            text.tofile(folder / file)
        train(folder, 0, 2)
        for seed in SEEDS:
            for steps in STEPS:
                tried.append(train(folder, seed, steps))
                if tried[-1]["val_loss"] <= LOSS:
                    break
            rows.append(tried[-1])
        rows.append(train(folder, SEEDS[0], rows[0]["steps"], cold=True))
    save_result("time_to_loss", {"flags": FLAGS, "rows": rows, "tried": tried})
    lines = [
        [
            f"seed {row['seed']}" + row["cold"] * ", a machine's first run",
            row["steps"],
            f"{row['val_loss']:.3f}",
            f"{row['training_seconds']:.1f}",
            f"{row['seconds']:.1f}",
            "met" if row["val_loss"] <= LOSS and row["seconds"] <= AIM_SECONDS else "missed",
        ]
        for row in rows
    ]
    columns = [hardware(), "Steps", "Loss", "Seconds in those steps", "Seconds in all", "Aim"]
    publish_table("performance.md", "time to loss", columns, lines)


if __name__ == "__main__":
    main()
