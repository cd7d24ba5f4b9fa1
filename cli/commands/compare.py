"""`mlx-triple compare`: train several models alike, over several seeds."""

import dataclasses
import inspect
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from mlx_triple.errors import UserError

from ..common import ARCH_HELP, JsonFlag, console, emit_json, parse_integers, print_table
from ..train_options import setting_parameters


def compare(
    arch: Annotated[
        list[str] | None,
        typer.Option(help=f"Repeat for each model. {ARCH_HELP}", show_default="triple, transformer-modern"),
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="Separated by commas.", show_default="0,1,2")] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(help="A setting and its values, such as layers=2,4; repeatable.", metavar="NAME=A,B"),
    ] = None,
    learning_rates: Annotated[
        str | None, typer.Option(help="Rates to try on the first seed; each model goes on with its best.")
    ] = None,
    match: Annotated[
        bool | None, typer.Option(help="Give the models equal parameters.", show_default="match")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder of the runs.", show_default="a new one in runs/")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the comparison in --out.")] = False,
    config: Annotated[
        Path | None, typer.Option(help="A YAML, TOML or JSON file of train's settings. Flags beat it.")
    ] = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Compare architectures or settings at equal parameters, on the same batches, over several seeds."""
    from mlx_triple.measuring import compare as comparison
    from mlx_triple.training.events import Interrupted, Observer, Start, Summary

    status = console.status("reading the data")

    class Display(Observer):
        def started(self, start: Start) -> None:
            self.name, self.iters = start.out.name, start.settings.recipe.iters
            status.update(Text(f"{self.name}  starting"))
            if not console.is_terminal:
                console.print(f"{self.name}  training for {self.iters:,} steps")

        def stepped(self, step: int, loss: float, tokens_per_second: float) -> None:
            status.update(Text(f"{self.name}  step {step:,}/{self.iters:,}  loss {loss:.3f}"))

    def on_run(name: str, summary: Summary) -> None:
        console.print(f"{name}  validation loss {_figure(summary.val_loss)}")

    if resume and out is None:
        raise UserError("--resume needs --out, the folder of the comparison to continue")
    out = out or comparison.new_folder()
    try:
        with status:
            rows = comparison.compare(
                out,
                archs=arch,
                seeds=None if seeds is None else parse_integers(seeds, "--seeds", minimum=0),
                learning_rates=None if learning_rates is None else _rates(learning_rates),
                vary=_varied(vary or []),
                match=match,
                resume=resume,
                config=config,
                observer=Display(),
                on_run=on_run,
                **settings,
            )
    except KeyboardInterrupt as stopped:
        with suppress(OSError):  # after SIGHUP there may be no terminal to tell
            if (out.expanduser() / comparison.PLAN).exists():
                console.print(
                    f"Stopped. To continue:\n  mlx-triple compare --out={shlex.quote(str(out))} --resume"
                )
        raise typer.Exit(128 + stopped.signal if isinstance(stopped, Interrupted) else 130) from None

    if as_json:
        emit_json([dataclasses.asdict(row) for row in rows])
    else:
        print_table(
            ["model", "params", "lr", "tokens/s", "in windows", "with context"],
            [
                [
                    row.name,
                    f"{row.parameters:,}",
                    f"{row.learning_rate:g}",
                    f"{row.tokens_per_second or 0:,.0f}",
                    _figure(row.val_loss, row.val_loss_sd),
                    _figure(row.val_loss_with_context, row.val_loss_with_context_sd),
                ]
                for row in rows
            ],
        )
        over = f"mean±deviation of {len(rows[0].seeds)} seeds" if rows[0].seeds[1:] else "one seed"
        console.print(f"Validation loss in nats a token after {rows[0].tokens:,} training tokens; {over}.")
        console.print("lr is the learning rate. With context, a model has read the text before each token.")
    console.print(f"Plot: {out / comparison.PLOT}")


def _figure(mean: float | None, deviation: float | None = None) -> str:
    return "-" if mean is None else f"{mean:.3f}" + ("" if deviation is None else f"±{deviation:.3f}")


def _rates(text: str) -> list[float]:
    with suppress(ValueError):
        if rates := [float(part) for part in text.replace(",", " ").split()]:
            return rates
    raise UserError(f"--learning-rates takes numbers separated by commas, such as 3e-3,6e-3; got {text!r}")


def _varied(texts: list[str]) -> dict[str, list[Any]]:
    varied: dict[str, list[Any]] = {}
    for text in texts:
        name, equals, values = text.partition("=")
        if not equals:
            raise UserError(f"--vary takes a setting and its values, such as layers=2,4; got {text!r}")
        own = varied.setdefault(name.strip().lstrip("-").replace("-", "_"), [])
        own += map(_value, values.replace(",", " ").split())
    return varied


def _value(word: str) -> Any:
    for read in (int, float, {"true": True, "false": False}.__getitem__):
        with suppress(ValueError, KeyError):
            return read(word.lower())
    return word


def register(app: typer.Typer) -> None:
    *own, _ = inspect.signature(compare).parameters.values()
    # These two are hidden and not left out, so that the refusal can say why.
    shared = [each for each in setting_parameters(hidden=("minutes", "init_from")) if each.name != "arch"]
    compare.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    app.command()(compare)
