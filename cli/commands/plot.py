"""`mlx-triple plot`: compare the curves of runs."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_triple.training.metrics import X_AXES, Y_AXES, plot_runs

from ..common import JsonFlag, console, emit_json


def plot(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, finished or not.")],
    out: Annotated[Path, typer.Option(help="The picture to write: .png, .svg or .pdf.")] = Path("loss.png"),
    x: Annotated[str, typer.Option("--x", help=f"One of: {', '.join(X_AXES)}.")] = "step",
    y: Annotated[
        str, typer.Option("--y", help=f"One of: {', '.join(Y_AXES)}. Only bits compare across tokenizers.")
    ] = "loss",
    log: Annotated[bool, typer.Option("--log", help="Use a logarithmic y axis.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Plot the training and validation loss of one or more runs."""
    plot_runs(runs, out, x=x, y=y, logy=log)
    console.print(f"Wrote {out}")
    if as_json:
        emit_json({"plot": str(out)})


def register(app: typer.Typer) -> None:
    app.command()(plot)
