"""`mlx-triple train`: train a model into a run folder."""

import dataclasses
import inspect
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..common import JsonFlag, console, emit_json
from ..train_options import setting_parameters

if TYPE_CHECKING:
    from mlx_triple.training.events import Start, Summary


def train(
    out: Annotated[
        Path | None, typer.Option(help="The run folder.", show_default="a new one in runs/")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    config: Annotated[
        Path | None, typer.Option(help="A YAML, TOML or JSON file of these settings. Flags beat it.")
    ] = None,
    as_json: JsonFlag = False,
    **settings: Any,
) -> None:
    """Train a model. With no arguments: a small one, on text that comes with Python."""
    from mlx_triple.training import job

    from ..generate_options import skip_transformers
    from ..train_progress import TrainingDisplay

    skip_transformers()
    try:
        with TrainingDisplay() as display:
            summary = job.train(out, resume=resume, config=config, observer=display, **settings)
    except job.Interrupted as stopped:
        # After SIGHUP there may be no terminal to tell.
        with suppress(OSError):
            if stopped.summary.rank == 0:
                _show_stop(stopped.summary, as_json)
        raise typer.Exit(128 + stopped.signal) from None
    if summary.rank == 0:
        _show_result(summary, display.start, as_json)


def _quoted(folder: str | Path) -> str:
    """The folder as a shell word that no command takes for a flag."""
    return shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))


def _show_stop(summary: "Summary", as_json: bool) -> None:
    if as_json:
        emit_json(dataclasses.asdict(summary))
    console.print(f"Stopped and saved at step {summary.step:,} of {summary.iters:,}. To continue:")
    console.print(f"  mlx-triple train --out {_quoted(summary.out)} --resume")


def _scores(bits: float | None, loss: float) -> str:
    return f"loss {loss:.3f}" if bits is None else f"{bits:.3f} bits/byte, loss {loss:.3f}"


def _show_result(summary: "Summary", start: "Start", as_json: bool) -> None:
    from mlx_triple import runs
    from mlx_triple.training.best import BEST
    from mlx_triple.training.validation import sample

    from ..train_progress import show_sample

    speed = (
        f"{summary.seconds:,.0f} s, {summary.tokens_per_second or 0:,.0f} tokens/s, {summary.backend} backend"
    )
    console.print(f"Finished step {summary.step:,} ({speed}).")
    if summary.best_step not in (None, summary.step):
        is_the_run = runs.read_config(summary.out)["format_version"] > 1
        kept = "is the run's model" if is_the_run else f"is kept in {Path(summary.out) / BEST}"
        console.print(f"Step {summary.best_step:,} scored best, and {kept}.")
    if summary.val_loss is not None:
        scored = (
            "on whole chats" if start.chats else f"in windows of {start.settings.recipe.seq_len:,} tokens"
        )
        console.print(f"Validation: {_scores(summary.val_bits_per_byte, summary.val_loss)}, {scored}")
    if summary.val_loss_with_context is not None:
        streamed = _scores(summary.val_bits_per_byte_with_context, summary.val_loss_with_context)
        read = "as one stream" if start.settings.model.takes_any_length else "in overlapping windows"
        console.print(f"With context: {streamed}, on {summary.val_tokens_with_context:,} tokens {read}")
    if as_json:
        emit_json(dataclasses.asdict(summary))
        return
    if start.settings.options.sample_tokens:
        show_sample("Sample:", sample(*runs.load(summary.out), start.prompt, start.settings.options))
    run, prompt = _quoted(summary.out), shlex.quote(start.prompt)
    console.print(
        "Try next:\n  mlx-triple " + (f"chat {run}" if start.chats else f"generate {run} --prompt {prompt}")
    )


def register(app: typer.Typer) -> None:
    *own, _ = inspect.signature(train).parameters.values()
    train.__signature__ = inspect.Signature([*own, *setting_parameters()])  # type: ignore[attr-defined]
    app.command()(train)
