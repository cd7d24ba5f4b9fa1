"""`mlx-triple eval`: score a run on a text."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlx_triple.errors import UserError

from ..common import JsonFlag, console, emit_json, print_table

if TYPE_CHECKING:
    from mlx_triple.evaluation_text import PositionLoss


def evaluate(
    run: Annotated[Path, typer.Argument(help="A run folder or Hub id.")],
    data: Annotated[list[str], typer.Option(help="Files, folders, globs or data sets, as for train.")],
    seq_len: Annotated[
        int | None,
        typer.Option(
            min=1, help="Tokens in a window, which starts from empty state.", show_default="as trained"
        ),
    ] = None,
    stream: Annotated[
        bool, typer.Option("--stream", help="Score the text as one stream, with the state carried along.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also score the text that the run was trained on.")
    ] = False,
    context: Annotated[
        list[str] | None,
        typer.Option(help="Files or folders that the phrase lookup may read, less the scored text."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw loss by position into this image.")] = None,
    mask_prompt: Annotated[
        bool | None, typer.Option(help="Score only the replies of chats.", show_default="as trained")
    ] = None,
    encoding: Annotated[str, typer.Option(help="Encoding of the data.")] = "utf-8",
    text_field: Annotated[
        str | None,
        typer.Option(help="The column or field that holds the text.", show_default="as trained"),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Score a run on the part of a text that it was not trained on."""
    from rich.progress import Progress

    from mlx_triple import runs
    from mlx_triple.data.context import check_lookup, load_context
    from mlx_triple.data.conversations import longest_chat
    from mlx_triple.data.holdout.scoring import load_unseen, reading_of
    from mlx_triple.evaluation_text import evaluate_text
    from mlx_triple.measuring.info import trained_length
    from mlx_triple.support import plots

    if stream and seq_len:
        raise UserError("--stream has no windows; leave out --seq-len")
    if plot:
        plots.check_plot_path(plot)
    title, run = run.resolve().name, runs.locate(run)
    model, tokenizer = runs.load(run)
    window = None if stream else seq_len or trained_length(run)
    if window:
        model.config.check_length(window)
    if context:
        check_lookup(model.config)
    reading = reading_of(
        run, runs.read_config(run)["format_version"], data, encoding, text_field, mask_prompt
    )
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading", total=None)

        def advance(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        unseen = load_unseen(run, reading, tokenizer, everything, advance)
        text, protocol = unseen.packed(), f"windows of {window:,}" if window else "one stream"
        if window and unseen.store.chats and reading.version > 1:
            if not seq_len and not unseen.is_run_split:
                window = unseen.chat_length(longest_chat(model.config))
            text, protocol = unseen.rows(window), f"conversations of up to {window:,}"
        index = None
        if context:
            index = load_context(context, tokenizer, encoding=encoding, text_field=text_field, without=text)
        bar.reset(task, description="Scoring")
        metrics, by_position, _ = evaluate_text(model, text, window, advance, context=index)
        curves = {protocol: by_position}
        if plot and stream:
            # Parts of a text differ in difficulty, so only the gap to this curve shows what context buys.
            bar.reset(task, description="Scoring windows to compare")
            trained = trained_length(run)
            curves[f"windows of {trained:,}"] = evaluate_text(model, text, trained, advance).by_offset
    if json:
        details = {"seq_len": window, "tokens_left_out": unseen.left_out, "context": context or []}
        emit_json(metrics._asdict() | details | {"by_position": [row._asdict() for row in by_position]})
    else:
        rows = [
            ("loss (nats a token)", f"{metrics.loss:.4f}"),
            (
                "bits per byte",
                "unknown" if math.isnan(metrics.bits_per_byte) else f"{metrics.bits_per_byte:.4f}",
            ),
            ("perplexity", f"{metrics.perplexity:,.2f}"),
            ("accuracy", f"{metrics.accuracy:.2%}"),
            ("tokens", f"{metrics.tokens:,}"),
            ("context", protocol + (", and --context" if context else "")),
        ]
        print_table(["", ""], rows)
    if plot:
        lines = {label: _line(points) for label, points in curves.items()}
        xlabel = "position in the text" if stream else "position in the window (tokens of context)"
        plots.line_plot(plot, lines, xlabel=xlabel, ylabel="loss (nats a token)", title=title, logx=True)
        console.print(f"Drew {plot}")


def _line(points: list[PositionLoss]) -> tuple[list[float], list[float]]:
    return [(point.first + point.last) / 2 for point in points], [point.loss for point in points]


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)
