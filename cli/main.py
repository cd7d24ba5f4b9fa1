"""The entry point. Commands import MLX only when they run, so that --help is quick."""

import importlib
import logging
import pkgutil
import sys

import typer

from mlx_triple.errors import UserError

from . import commands
from .common import ConsoleHandler, console

app = typer.Typer(
    help="Train, profile and sample small recurrent language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _show_notices() -> None:
    logger = logging.getLogger("mlx_triple")
    logger.handlers = [ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


for _module in pkgutil.iter_modules(commands.__path__):
    importlib.import_module(f"{commands.__name__}.{_module.name}").register(app)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="mlx-triple")
    except (UserError, OSError) as error:
        console.print(f"error: {error}")
        sys.exit(1)
