"""The Typer application, and what its parser does for every command."""

import functools
import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mlx_triple.support.terminal import printable

from .common import ConsoleHandler

PATH_LISTS = ("--data", "--val-data", "--context")


@functools.cache
def make_app(commands: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        callback=_show_notices,
        help="Train, profile and sample small recurrent language models.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name in commands:
        importlib.import_module(f".commands.{name}", __package__).register(app)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("mlx-triple"))
        raise typer.Exit


def _show_notices(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    logger = logging.getLogger("mlx_triple")
    logger.handlers = [ConsoleHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        command: Any = self
        depth = 0
        while depth < len(args) and args[depth] in getattr(command, "commands", ()):
            command, depth = command.commands[args[depth]], depth + 1
        with _printable_errors():
            return super().parse_args(ctx, args[:depth] + _one_path_a_flag(command, args[depth:]))

    def invoke(self, ctx: Any) -> Any:
        with _printable_errors():
            return super().invoke(ctx)


@contextmanager
def _printable_errors() -> Iterator[None]:
    """The parser's own errors quote words of the command line, which may be files' names."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message") and hasattr(error, "message"):
            error.message = printable(error.message)
        raise


def _one_path_a_flag(command: Any, args: list[str]) -> list[str]:
    """`--data a b` as `--data a --data b`, since the parser gives a flag one value and a shell gives many."""
    options = {name: param for param in command.params for name in param.opts if name.startswith("-")}
    missing = sum(param.required for param in command.params if not param.opts[0].startswith("-"))
    flag, extra = None, {}
    words = enumerate(args)
    for index, word in words:
        if word == "--":
            missing -= len(args) - index - 1
            break
        if word.startswith("-"):
            name, has_value, _ = word.partition("=")
            flag = name if name in PATH_LISTS and name in options and options[name].multiple else None
            if name in options and not has_value and not options[name].is_flag:
                next(words, None)
        elif flag:
            extra[index] = flag
        else:
            missing -= 1
    # In `eval --data a.txt RUN` the run is no data. It is the last word that looks like one, or the last.
    ranked = sorted(extra, key=lambda index: (Path(args[index], "config.json").is_file(), index))
    for index in ranked[::-1][: max(missing, 0)]:
        del extra[index]
    return [f"{extra[index]}={word}" if index in extra else word for index, word in enumerate(args)]
