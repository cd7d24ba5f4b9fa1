"""What `train` chooses when it is given no length, or only minutes, and how good the choices are.

python -m benchmarks.budget [passes] [corpora] [minutes] [tuning] [--minutes 5] [--sizes tiny small]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import mlx_triple
from benchmarks.common import RESULTS, data_dir, publish_table, save_result
from mlx_triple.training.metrics import read_metrics

Table = tuple[list[str], list[list[Any]]]


def _settings(run: str | Path) -> dict[str, Any]:
    saved = json.loads(Path(run, "settings.json").read_text())
    return saved["recipe"] | saved["options"]


def _excerpt(path: Path, source: Path, start: int, size: int) -> Path:
    path.write_text(source.read_text(encoding="utf-8-sig")[start : start + size], encoding="utf-8")
    return path


def passes(scratch: Path, _: argparse.Namespace) -> Table:
    """The trials behind the limit of ten passes and the rule for the decay."""
    source = data_dir() / "tinyshakespeare" / "input.txt"
    data = _excerpt(scratch / "part.txt", source, 0, 20_000)
    held = _excerpt(scratch / "next.txt", source, 20_000, 10_000)
    rows = []
    for epochs, decay in ((5, 0.2), (10, 0.2), (None, None), (20, 6.4)):
        out = scratch / f"passes-{epochs}"
        run = mlx_triple.train(out, data=data, val_data=held, epochs=epochs, weight_decay=decay)
        name = f"{epochs or 10} passes, decay {_settings(out)['weight_decay']}" + " (the default)" * (
            not epochs
        )
        losses = read_metrics(out)[-1]["val_loss"], run.val_loss, run.val_loss_with_context
        rows.append([name, run.step, *(f"{loss:.3f}" for loss in losses)])
    return [
        "20 kB of Shakespeare",
        "Steps",
        "Loss at the last step",
        "Loss of the run's model",
        "The same, with context",
    ], rows


def corpora(scratch: Path, _: argparse.Namespace) -> Table:
    """The default run's model against the best validation that it saw, on the same windows."""
    books = data_dir() / "gutenberg"
    texts = {
        "20 kB": _excerpt(scratch / "20k.txt", books / "pg74.txt", 50_000, 20_000),
        "1 MB": _excerpt(scratch / "1m.txt", books / "pg2701.txt", 50_000, 1_000_000),
        "5 MB": books,
    }
    rows = []
    for name, data in texts.items():
        run = mlx_triple.train(scratch / name, data=data)
        seen = {row["step"]: row["val_loss"] for row in read_metrics(run.out) if "val_loss" in row}
        losses = [min(seen.values()), seen[run.step], seen[run.best_step], run.val_loss]
        rows.append([name, run.step, _settings(run.out)["weight_decay"], *(f"{x:.3f}" for x in losses)])
    return [
        "Books",
        "Steps",
        "Weight decay",
        "Lowest loss seen",
        "Loss at the last step",
        "Loss of the run's model",
        "The same, on all held-out text",
    ], rows


def minutes(scratch: Path, args: argparse.Namespace) -> Table:
    """The whole command, timed from outside, against each other size given the same time."""

    def timed(data: Path, size: str | None) -> tuple[dict[str, Any], float, float]:
        out = scratch / f"{data.name}-{size}"
        flags = [f"--data={data}", f"--out={out}", f"--minutes={args.minutes}", "--json"]
        flags += [f"--size={size}"] * bool(size)
        started = time.monotonic()
        printed = subprocess.check_output([sys.executable, "-m", "mlx_triple.cli", "train", *flags])
        seconds = time.monotonic() - started
        # Each run bounds its last validation by its own speed, so `eval` scores them alike.
        score = [sys.executable, "-m", "mlx_triple.cli", "eval", str(out), f"--data={data}", "--seq-len=64"]
        loss = json.loads(subprocess.check_output([*score, "--json"]))["loss"]
        return _settings(out) | json.loads(printed), seconds, loss

    rows = []
    for name, folder in (("Python source", "python"), ("Books", "gutenberg")):
        runs = {"chosen": timed(data_dir() / folder, None)}
        chosen, _, chosen_loss = runs["chosen"]
        runs |= {size: timed(data_dir() / folder, size) for size in args.sizes if size != chosen["size"]}
        for kind, (run, seconds, loss) in runs.items():
            label = f"{name}, `{run['size']}`" + " (chosen)" * (kind == "chosen")
            share = f"{seconds / 60 / args.minutes:.0%}"
            rows.append(
                [label, run["batch_size"], run["step"], share, f"{loss:.3f}", f"{chosen_loss / loss:.3f}"]
            )
    return [
        f"`--minutes {args.minutes:g}`",
        "Batch",
        "Steps",
        "Time used",
        "Loss",
        "Chosen size's loss ÷ this",
    ], rows


def tuning(scratch: Path, _: argparse.Namespace) -> Table:
    """Default tuning of a `tiny` model that has had 500 steps of WikiText."""
    base = mlx_triple.train(scratch / "base", data=data_dir() / "wikitext-2-raw" / "wiki.test.raw", iters=500)
    rows = []
    for data in sorted((data_dir() / "jsonl").glob("*.jsonl")):
        start: dict[str, Any] = {"init_from": base.out, "data": data}
        before = mlx_triple.train(scratch / f"{data.stem}-before", iters=1, learning_rate=1e-12, **start)
        run = mlx_triple.train(scratch / data.stem, **start)
        losses = (f"{loss:.3f}" for loss in (before.val_loss, run.val_loss))
        rows.append([f"`{data.name}`", _settings(run.out)["seq_len"], run.step, *losses])
    return ["Chats", "Length", "Steps", "Loss before", "Loss after"], rows


SECTIONS = {section.__name__: section for section in (passes, corpora, minutes, tuning)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--sizes", nargs="+", default=["tiny", "small"], help="a GPU should add base")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    saved = RESULTS / "budget.json"
    for name in args.sections or SECTIONS:
        with tempfile.TemporaryDirectory() as scratch:
            columns, rows = SECTIONS[name](Path(scratch), args)
        results = json.loads(saved.read_text()) if saved.exists() else {}
        save_result("budget", results | {name: [dict(zip(columns, row, strict=True)) for row in rows]})
        publish_table("training.md", name, columns, rows)


if __name__ == "__main__":
    main()
