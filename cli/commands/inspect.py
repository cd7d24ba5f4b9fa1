"""`mlx-triple inspect`: a text coloured by its loss, and the passages that the lookup copied from."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from mlx_triple.support.terminal import printable

from .. import generate_options as options
from ..common import JsonFlag, console, emit_json, print_table

if TYPE_CHECKING:
    from mlx_triple.measuring.inspect import Token

# The colour of a loss below each number of nats.
COLOURS = {0.5: "green", 2.0: "default", 4.0: "yellow", float("inf"): "bold red"}
SHORTEST_PASSAGE, MOST_PASSAGES, QUOTED = 8, 10, 40


def inspect(
    run: options.Run,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="The text; - reads standard input.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the text from this file.")] = None,
    context: options.Context = None,
    encoding: Annotated[str, typer.Option(help="Encoding of files and standard input.")] = "utf-8",
    plot: Annotated[
        Path | None, typer.Option(help="Draw how long each head remembers into this image.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Colour a text by each token's loss, and show what the phrase lookup copied, and from where."""
    from mlx_triple import load
    from mlx_triple.data.context import check_lookup, read_context
    from mlx_triple.measuring import inspect as library
    from mlx_triple.support.plots import check_plot_path

    if plot:
        check_plot_path(plot)
    options.skip_transformers()
    model, tokenizer = load(run)
    text = options.read_prompt(prompt, prompt_file, encoding)
    if context:
        check_lookup(model.config)
    memory = library.memory_of_heads(model, tokenizer, text) if plot else None
    files = read_context(context, tokenizer, encoding=encoding) if context else None
    tokens = library.inspect(model, tokenizer, text, files)
    if json:
        emit_json([asdict(token) for token in tokens])
    else:
        _print_text(tokens)
        _print_passages(tokens)
    if plot and memory is not None:
        library.plot_memory(plot, memory)
        console.print(f"Drew {plot}")


def _style(token: Token) -> str:
    colour = next((name for limit, name in COLOURS.items() if token.loss < limit), "bold red")
    return f"{colour} underline" if token.lookup_share > 0.5 else colour


def _print_text(tokens: list[Token]) -> None:
    runs = itertools.groupby(tokens, _style)
    text = Text.assemble(*((printable("".join(token.token for token in own)), style) for style, own in runs))
    Console(soft_wrap=True).print(text)
    loss, share = (statistics.fmean(getattr(t, name) for t in tokens) for name in ("loss", "lookup_share"))
    print(f"\nTokens: {len(tokens):,}, at {loss:.3f} nats each, with {share:.0%} from the lookup.")
    console.print(
        "Green is under 0.5 nats, yellow over 2 and red over 4. Underlined is mostly from the lookup."
    )


def _print_passages(tokens: list[Token]) -> None:
    """The longest stretches whose sources advance in step with them."""

    def origin(token: Token) -> object:
        return token.source and (token.source.file, token.source.offset - token.offset)

    stretches = (list(own) for key, own in itertools.groupby(tokens, origin) if key)
    passages = sorted((own for own in stretches if len(own) >= SHORTEST_PASSAGE), key=len, reverse=True)
    rows = []
    for passage in sorted(passages[:MOST_PASSAGES], key=lambda own: own[0].offset):
        quote, source = "".join(token.token for token in passage), passage[0].source
        assert source is not None
        rows.append(
            (
                repr(quote[:QUOTED]) + "…" * (len(quote) > QUOTED),
                f"{passage[0].offset:,}",
                len(passage),
                f"{statistics.fmean(token.lookup_share for token in passage):.0%}",
                f"{source.file or 'the text'}, line {source.line:,}",
            )
        )
    if rows:
        print()
        print_table(["copied passage", "at byte", "tokens", "lookup", "source"], rows)


def register(app: typer.Typer) -> None:
    app.command()(inspect)
