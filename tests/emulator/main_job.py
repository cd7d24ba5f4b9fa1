"""Train and generate through the Metal text, self-check on, and compare with the plain path.

    python -m tests.emulator.main_job [options of `mlx-triple train`]

It reads Tiny Shakespeare from MLX_TRIPLE_DATA, and exits with 1 if the two paths differ.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx

from benchmarks.common import data_dir
from mlx_triple.cli.main import main
from mlx_triple.ops import dispatch, launch

from . import device, recorder

# The model and its recipe are the defaults. Validation and the sample are cut short.
OPTIONS = "--iters 100 --steps-per-report 1 --steps-per-eval 0 --val-fraction 0.002 --val-batches 1"
# Rounding grows as training goes on. A wrong gradient moves the loss by far more.
TOLERANCE = 1e-4


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main([*map(str, arguments), "--json"])
        except SystemExit as stop:
            if stop.code:
                raise
    return json.loads(out.getvalue())


def train(out, options):
    """The backend, and each step's loss followed by the validation loss."""
    summary = command("train", *OPTIONS.split(), "--sample-tokens", 0, *options, "--out", out)
    rows = map(json.loads, (out / "metrics.jsonl").read_text("utf-8").splitlines())
    losses = [row["train_loss"] for row in rows if row.get("train_loss") is not None]
    return summary["backend"], [*losses, summary["val_loss"]]


def generate(run):
    return command("generate", run, "--prompt", "ROMEO:\n", "--max-tokens", 40, "--temp", 0)


def run(folder, options):
    """What was found, and the names of the conditions that failed."""
    with dispatch.force("auto"), recorder.watching() as (checked, used):
        backend, losses = train(folder / "kernels", options)
        trained, _ = dict(used), used.clear()
        text = generate(folder / "kernels")["text"]
        decoded_on = dispatch.backend()
    with dispatch.force("plain"):
        _, plain_losses = train(folder / "plain", options)
        plain_text = generate(folder / "kernels")["text"]
    difference = max(abs(a - b) for a, b in zip(losses, plain_losses, strict=True))
    conditions = {
        "every op ran on its kernels": "plain" not in (backend, decoded_on) and trained and used,
        "the self-check compiled every launch": {*trained, *used} <= set(checked),
        "the losses are the plain path's": difference <= TOLERANCE,
        "the text is the plain path's": text == plain_text,
    }
    found = {
        "steps": len(losses) - 1,
        "first_loss": losses[0],
        "val_loss": losses[-1],
        "plain_val_loss": plain_losses[-1],
        "largest_difference": difference,
        "training_launches": recorder.by_file(trained),
        "decoding_launches": recorder.by_file(used),
        "text": text,
    }
    return found, [name for name, held in conditions.items() if not held]


if __name__ == "__main__":
    started, data = time.perf_counter(), data_dir() / "tinyshakespeare" / "input.txt"
    # Each kernel is launched hundreds of times, so optimising it pays.
    device.OPTIMISE_ABOVE_BYTES = 0
    mx.disable_compile()
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(device.Emulator()) as emulator,
        launch.redirect(emulator.launch),
    ):
        # A remembered verdict would skip the self-check.
        os.environ["MLX_TRIPLE_CACHE"] = scratch
        report, failed = run(Path(scratch), ["--data", data, *sys.argv[1:]])
    print(json.dumps({**report, "seconds": round(time.perf_counter() - started), "failed": failed}, indent=2))
    sys.exit(bool(failed))
