"""Options and helpers that `generate`, `chat` and `serve` share."""

import importlib
import importlib.util
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlx_triple.errors import UserError
from mlx_triple.generation.sampling import Sampling
from mlx_triple.support.terminal import printable

from .common import console

if TYPE_CHECKING:
    from mlx_triple.models.triple import LanguageModel


def _sampling(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling", **more)


Run = Annotated[str, typer.Argument(help="A run folder, or a Hub id.")]
Context = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Files or folders for the phrase lookup to read.")
]
Temp = Annotated[float, _sampling("Temperature; 0 is greedy.")]
TopP = Annotated[float, _sampling("Keep the likeliest tokens up to this probability.")]
TopK = Annotated[int, _sampling("Keep this many tokens; 0 keeps all.")]
MinP = Annotated[float, _sampling("Drop tokens under this share of the likeliest.")]
MinTokensToKeep = Annotated[int, _sampling("Tokens that --min-p spares.")]
XtcProbability = Annotated[float, _sampling("Chance to skip the top choices.")]
XtcThreshold = Annotated[float, _sampling("Probability that makes a top choice.")]
RepetitionPenalty = Annotated[float, _sampling("Above 1, discourages recent tokens.")]
RepetitionContextSize = Annotated[int, _sampling("How many tokens count as recent.")]
Seed = Annotated[int | None, _sampling("The same seed gives the same text.", show_default="random")]


def sampling(flags: typer.Context) -> dict[str, Any]:
    return {field.name: flags.params[field.name] for field in fields(Sampling) if field.name in flags.params}


def write(text: str) -> None:
    typer.echo(printable(text).encode(), nl=False)


def announce_pause(model: "LanguageModel", steps: int = -1, batched: bool = False) -> None:
    """Tell whoever watches, before the text starts and not in the middle of it. -1 steps is no limit."""
    from mlx_triple.generation.step import will_pause

    if console.is_terminal and will_pause(model, sys.maxsize if steps == -1 else steps, batched):
        console.print("Generation may pause for some seconds, once, while MLX compiles for this CPU.")


@contextmanager
def decoding(source: object, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{source} is not {encoding} text ({error}); name its encoding with --encoding"
        ) from None
    except LookupError:
        raise UserError(f"unknown text encoding {encoding!r}") from None


def read_prompt(prompt: str | None, file: Path | None, encoding: str) -> str:
    """A file or standard input is read as training text is: a BOM and CRLF change nothing."""
    if file and prompt is not None:
        raise UserError("give --prompt or --prompt-file, not both")
    if prompt not in (None, "-"):
        return str(prompt)
    if not file and prompt is None and (sys.stdin is None or sys.stdin.isatty()):
        return ""
    if file and (file.is_dir() or not file.exists()):
        raise UserError(f"--prompt-file: there is no file {file}")
    data = file.read_bytes() if file else sys.stdin.buffer.read()
    with decoding(file or "standard input", encoding):
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")


def skip_transformers() -> None:
    """Import the two modules of mlx-lm that decoding uses, without its `__init__`.

    That would import transformers, which takes longer than a short text does. It is left to run if mlx-lm is
    ever imported whole.
    """
    if "mlx_lm" in sys.modules or not (spec := importlib.util.find_spec("mlx_lm")):
        return
    sys.modules["mlx_lm"] = importlib.util.module_from_spec(spec)
    try:
        importlib.import_module("mlx_lm.models.cache")
        importlib.import_module("mlx_lm.sample_utils")
    finally:
        del sys.modules["mlx_lm"]
        sys.modules.pop("mlx_lm.models", None)
