"""`mlx-triple export`: a copy of a run to share."""

from pathlib import Path
from typing import Annotated

import typer

from ..common import console
from ..generate_options import Run


def export(
    run: Run,
    out: Annotated[Path | None, typer.Option(help="The folder to write.")] = None,
    push: Annotated[str | None, typer.Option(metavar="HUB_ID", help="Upload as this model.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let everyone see the upload.")] = False,
) -> None:
    """Write a model folder that needs only mlx-lm, or upload one to the Hub."""
    from mlx_triple.export import export

    address = export(run, out, push=push, public=public)
    if out:
        console.print(f"Wrote {out}; its README.md shows how to run it.")
    if address:
        console.print(f"Uploaded to {address}, {'publicly' if public else 'privately'}.")


def register(app: typer.Typer) -> None:
    app.command()(export)
