"""Options and output that the commands share."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mlx_triple.errors import UserError
from mlx_triple.models.config import ARCHITECTURES, SIZES
from mlx_triple.support.terminal import printable


class _PlainConsole(Console):
    """Paths and users' text are never read as styles, by Rich or by the terminal."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


console = _PlainConsole(stderr=True, soft_wrap=True)

ARCH_HELP = f"One of: {', '.join(ARCHITECTURES)}."
MODEL_PANEL = "Model"

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value on standard output.")]
Arch = Annotated[str | None, typer.Option(help=ARCH_HELP, show_default="triple", rich_help_panel=MODEL_PANEL)]
Size = Annotated[
    str | None,
    typer.Option(help=f"Shape, and recipe in train: {', '.join(SIZES)}.", rich_help_panel=MODEL_PANEL),
]
DModel = Annotated[int | None, typer.Option(help="Model width.", rich_help_panel=MODEL_PANEL)]
Layers = Annotated[int | None, typer.Option(help="Number of layers.", rich_help_panel=MODEL_PANEL)]
Heads = Annotated[int | None, typer.Option(help="Heads in a layer.", rich_help_panel=MODEL_PANEL)]
StateDim = Annotated[int | None, typer.Option(help="State size of a head.", rich_help_panel=MODEL_PANEL)]


class ConsoleHandler(logging.Handler):
    """Shows the library's notices on standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage())


def parse_integers(text: str, flag: str, minimum: int = 1) -> list[int]:
    """The numbers of a comma-separated option such as `--seq-lens 64,512`."""
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) >= minimum for part in parts):
        raise UserError(f"{flag} takes whole numbers from {minimum} up, separated by commas; got {text!r}")
    return [int(part) for part in parts]


def emit_json(value: Any) -> None:
    """Print strict JSON, in which a number that is not finite becomes null."""
    print(json.dumps(_finite(value)))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a result on standard output, with the first column to the left and the others to the right."""
    table = Table(box=None, pad_edge=False, show_header=any(columns))
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    _PlainConsole().print(table)
