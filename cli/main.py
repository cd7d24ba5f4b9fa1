"""The entry point. Commands import MLX only when they run, so that --help is quick."""

import logging
import sys
from typing import Annotated

import typer

from mlx_triple.errors import UserError

from .commands import (
    chat,
    doctor,
    eval,
    export,
    generate,
    info,
    plot,
    profile,
    recall,
    serve,
    tokenizer,
    train,
    trie,
)
from .common import ConsoleHandler, console

WATCHDOG_ADVICE = (
    "macOS stopped GPU work that held up the display. Use a smaller --batch-size or --seq-len, let the "
    "display sleep, or set AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1. A training run goes on with --resume."
)

app = typer.Typer(
    help="Train, profile and sample small recurrent language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("mlx-triple"))
        raise typer.Exit


@app.callback()
def _show_notices(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    logger = logging.getLogger("mlx_triple")
    logger.handlers = [ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


for _command in (
    train,
    generate,
    chat,
    eval,
    profile,
    recall,
    serve,
    export,
    info,
    plot,
    doctor,
    tokenizer,
    trie,
):
    _command.register(app)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="mlx-triple")
    except (UserError, OSError) as error:
        console.print(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:
        if "Impacting Interactivity" not in str(error):
            raise
        console.print(f"error: {error}\n{WATCHDOG_ADVICE}")
        sys.exit(1)
