"""Each command from start to exit, on a small and a large input."""

import functools
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import psutil

from .settings import Rank, Settings, Task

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
REPEAT_SECONDS = 5  # a command is not run again once it has taken this long in all


def write_text(path: Path, size: int) -> None:
    """About `size` bytes of the Python reference's words in a seeded order, which needs no corpus."""
    words = np.array(" ".join(topics.values()).encode("ascii", "ignore").split(), dtype=object)
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < size:
            lines = b"".join(b" ".join(line) + b"\n" for line in rng.choice(words, (10_000, 12)))
            file.write(lines[: size - file.tell()])


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int  # resident


def execute(template: str, folder: Path) -> Usage:
    paths = {
        "run": folder / "run",
        "out": Path(tempfile.mkdtemp(dir=folder)) / "out",
        "text": folder / "input.txt",
    }
    command = [
        sys.executable,
        "-m",
        "mlx_triple.cli",
        *(word.format(**paths) for word in shlex.split(template)),
    ]
    environment = {**os.environ, "MLX_TRIPLE_CACHE": str(folder / "cache")}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    with ThreadPoolExecutor(1) as waiter:
        ended = waiter.submit(process.communicate)
        # The system's own record of a child's peak starts from its parent's.
        while not wait([ended], 0.01).done:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
    if process.returncode:
        sys.exit(f"`mlx-triple {template}` failed:\n{ended.result()[1][-2000:].decode(errors='replace')}")
    return Usage(time.perf_counter() - started, peak)


def tasks(settings: Settings) -> Iterator[Task]:
    workspace = functools.cache(_workspace)
    for template in COMMANDS:
        small, share = INPUTS.get(template.split()[0], (None, 0))
        for size in (small, int(share * settings.large_input_bytes)) if small else (None,):
            label = template + (f", {size:,} bytes" if size else "")
            yield Task(Rank.COMMANDS, label, functools.partial(_measure, template, size, settings, workspace))


def _workspace() -> tempfile.TemporaryDirectory[str]:
    """A folder with a trained run, which lasts as long as this object."""
    folder = tempfile.TemporaryDirectory()
    execute("train --out {run} --size tiny --iters 1", Path(folder.name))
    return folder


def _measure(template: str, size: int | None, settings: Settings, workspace: Any) -> dict[str, list[Any]]:
    folder = Path(workspace().name)
    write_text(folder / "input.txt", size or 0)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    times: list[float] = []
    while len(times) < settings.command_repeats and sum(times) < REPEAT_SECONDS:
        times.append(execute(template, folder).seconds)
    row = {
        "command": template.format(text="FILE", out="DIR", run="RUN"),
        "input_bytes": size,
        "first_seconds": times[0],
        "median_seconds": statistics.median(times),
        "spread": (max(times) - min(times)) / statistics.median(times) if times[1:] else None,
    }
    return {"rows": [row]}
