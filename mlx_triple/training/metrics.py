"""metrics.jsonl, the loss plot drawn from it, and the trackers that get a copy of each row."""

import importlib.util
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..support.plots import check_plot_path, line_plot

METRICS = "metrics.jsonl"
TRACKERS = ("wandb", "swanlab")
X_AXES = {"step": "step", "tokens": "training tokens", "seconds": "training time (seconds)"}
# For each choice of y axis: its label, and the key of each kind of curve.
Y_AXES = {
    "loss": ("loss (nats a token)", {"train": "train_loss", "validation": "val_loss"}),
    "bits-per-byte": ("bits a byte", {"validation": "val_bits_per_byte"}),
}

Row = dict[str, Any]


def _whole_rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row and the offset of its end. A line that a crash cut short is no row."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, end


def read_metrics(run: str | Path) -> list[Row]:
    """The rows of a run, which may still be training."""
    path = Path(run).expanduser() / METRICS
    if not path.is_file():
        raise UserError(f"{run} is not a run: it has no {METRICS}")
    return [row for row, _ in _whole_rows(path)]


class MetricsLog:
    """At most one row a step, in order."""

    def __init__(self, folder: Path, step: int) -> None:
        """Rows after `step` describe work that was lost and will be done again, so they are dropped."""
        self.path = folder / METRICS
        self.path.touch()
        self._keep_up_to(step)

    def _keep_up_to(self, step: int) -> None:
        self.last: Row = {"step": 0}
        length = 0
        for row, end in _whole_rows(self.path):
            if row["step"] > step:
                break
            self.last, length = row, end
        with self.path.open("r+b") as file:
            file.truncate(length)

    def write(self, row: Row) -> None:
        """Add a row, or replace the last if it is of the same step."""
        if row["step"] == self.last["step"]:
            self._keep_up_to(row["step"] - 1)
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self.last = row


def plot_runs(
    runs: Sequence[str | Path], path: str | Path, *, x: str = "step", y: str = "loss", logy: bool = False
) -> None:
    """Draw the curves of one or more runs, each run in its own colour."""
    check_plot_path(path)
    for name, choice, choices in (("x", x, X_AXES), ("y", y, Y_AXES)):
        if choice not in choices:
            raise UserError(f"unknown {name} axis {choice!r}; choose from {', '.join(choices)}")
    ylabel, curves = Y_AXES[y]
    names = [Path(run).resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run) for run in runs]
    series, styles = {}, {}
    for index, (run, name) in enumerate(zip(runs, names, strict=True)):
        rows = read_metrics(run)
        for kind, key in curves.items():
            if points := [row for row in rows if key in row and x in row]:
                label = f"{name}, {kind}"
                series[label] = [row[x] for row in points], [row[key] for row in points]
                faint = {"alpha": 0.45, "linewidth": 1} if kind == "train" else {}
                styles[label] = {"color": f"C{index}", **faint}
    if not series:
        raise UserError(f"there is nothing to plot yet: no {y} is recorded in {', '.join(map(str, runs))}")
    line_plot(path, series, xlabel=X_AXES[x], ylabel=ylabel, logy=logy, styles=styles)


def check_trackers(report_to: str | None) -> None:
    for name in (report_to or "").replace(",", " ").split():
        if name not in TRACKERS:
            raise UserError(f"unknown report_to {name!r}; choose from {', '.join(TRACKERS)}")
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--report-to {name} needs that package: pip install {name}")


class Tracker:
    """Sends rows to W&B or SwanLab through mlx-lm's callbacks, under the names that mlx-lm uses."""

    def __init__(self, report_to: str, project_name: str, folder: Path, settings: dict[str, Any]) -> None:
        from mlx_lm.tuner import callbacks

        create: Any = callbacks.get_reporting_callbacks
        self._callback = create(report_to, project_name, str(folder), settings)

    def send(self, row: Row) -> None:
        validation = {key: value for key, value in row.items() if "val_" in key}
        training = {key: value for key, value in row.items() if key not in validation and key != "step"}
        training["trained_tokens"] = training.pop("tokens")
        self._callback.on_train_loss_report({"iteration": row["step"], **training})
        if validation:
            self._callback.on_val_loss_report({"iteration": row["step"], **validation})
