"""`mlx-triple trie stats`: how much context identifies a passage of a corpus."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlx_triple.trie.config import ASSUMED_BITS_PER_BYTE, DEFAULT_DEPTH, MAX_DEPTH

from ..common import JsonFlag, console, emit_json, print_table

if TYPE_CHECKING:
    from mlx_triple.trie.stats import TrieStats

BUFFERS = (0, 1, 2, 5, 10, 15)
MAX_BARS = 32
BAR_WIDTH = 40
QUOTED = 32


def stats(
    data: Annotated[
        list[str] | None,
        typer.Option(help="A file, a folder or a dataset name; repeatable.", show_default="a built-in text"),
    ] = None,
    depth: Annotated[int, typer.Option(min=1, max=MAX_DEPTH, help="Depth of the trie.")] = DEFAULT_DEPTH,
    tokenizer: Annotated[
        str, typer.Option(help="As for train: byte, minimind, a folder or a file.")
    ] = "byte",
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Count only this many first tokens.")] = None,
    entropy: Annotated[
        float, typer.Option(help="The entropy that the prediction assumes, in bits a byte.")
    ] = ASSUMED_BITS_PER_BYTE,
    plot: Annotated[Path | None, typer.Option(help="Also draw the distribution into this image.")] = None,
    encoding: Annotated[str, typer.Option(help="Encoding of the data.")] = "utf-8",
    text_field: Annotated[str | None, typer.Option(help="The column or field that holds the text.")] = None,
    json: JsonFlag = False,
) -> None:
    """Count a corpus's trie, and find the depth (d_split) at which its passages become unique."""
    from mlx_triple.data.config import DataConfig
    from mlx_triple.data.corpus import load_stream
    from mlx_triple.data.run_files import sources_of
    from mlx_triple.data.tokenizer import load_tokenizer
    from mlx_triple.support.plots import check_plot_path
    from mlx_triple.trie.repeats import locate
    from mlx_triple.trie.stats import analyse, plot_stats

    if plot:
        check_plot_path(plot)
    loaded = load_tokenizer(tokenizer)
    with console.status("Counting"):
        stream = load_stream(data or [], loaded, encoding=encoding, text_field=text_field)
        result = analyse(stream, loaded, depth, max_tokens=max_tokens, bits_per_byte=entropy)
        config = DataConfig(data or [], encoding=encoding, text_field=text_field)
        locate(result.repeats, sources_of(config.data, config)["train"])
    if json:
        emit_json(dataclasses.asdict(result))
    else:
        _print_summary(result)
        _print_distribution(result)
        _print_buffers(result)
        _print_repeats(result)
    if result.unique_share < 0.9:
        console.print(
            f"Only {result.unique_share:.0%} of the windows are unique by depth {depth}, and the mean "
            "d_split leaves out the rest. The text repeats itself, or needs a larger --depth."
        )
    if plot:
        plot_stats(result, plot)
        console.print(f"Drew {plot}")


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def _print_summary(stats: TrieStats) -> None:
    measured = f"H = {stats.measured_entropy:.2f} bits a token, measured at order {stats.entropy_order}"
    rows = [
        ("tokens", f"{stats.tokens:,}"),
        (f"radix nodes to depth {stats.depth}", f"{stats.radix_nodes:,}"),
        ("events", f"{stats.events:,}"),
        ("decision events", f"{stats.decision_events:,}"),
        ("window tokens per event", _figure(stats.window_tokens_per_event)),
        ("windows that are unique", f"{stats.unique_share:.2%}"),
        ("mean d_split", _figure(stats.mean_d_split)),
        (
            f"  log2(N)/H, H = {stats.assumed_entropy:.2f} bits a token, assumed",
            _figure(stats.predicted_d_split),
        ),
        (f"  log2(N)/H, {measured}", _figure(stats.predicted_d_split_measured)),
        ("suggested depth", stats.suggested_depth),
    ]
    print_table(["", ""], rows)


def _print_distribution(stats: TrieStats) -> None:
    counts = stats.d_split_counts
    depths = [depth for depth, count in enumerate(counts) if count]
    if not depths:
        return
    bars = [(str(depth), counts[depth]) for depth in range(depths[0], depths[-1] + 1)]
    if len(bars) > MAX_BARS:
        bars[MAX_BARS - 1 :] = [
            (f"{bars[MAX_BARS - 1][0]}+", sum(count for _, count in bars[MAX_BARS - 1 :]))
        ]
    tallest = max(count for _, count in bars)
    print(f"\n{'d_split':>7} {'windows':>13} {'share':>6}")
    for label, count in bars:
        bar = "#" * round(BAR_WIDTH * count / tallest)
        print(f"{label:>7} {count:>13,} {count / sum(counts):>6.1%} {bar}".rstrip())


def _print_buffers(stats: TrieStats) -> None:
    if not stats.events:
        return
    events, tokens = stats.events_by_buffer, stats.window_tokens_by_buffer
    rows = [
        (
            buffer,
            f"{events[buffer]:,}",
            f"{events[buffer] / events[-1]:.3%}",
            f"{tokens[buffer] / tokens[-1]:.1%}",
        )
        for buffer in BUFFERS
        if buffer < stats.depth
    ]
    print()
    print_table(["decision buffer", "events kept", "of all events", "of window tokens"], rows)


def _print_repeats(stats: TrieStats) -> None:
    rows = []
    for repeat in stats.repeats:
        places = (
            f"{p.file}{f', document {p.document}' * (p.document > 1)}, line {p.line}" for p in repeat.places
        )
        rows.append(
            (repr(repeat.text[:QUOTED]) + "…" * (len(repeat.text) > QUOTED), repeat.tokens, "\n".join(places))
        )
    if rows:
        print()
        print_table(["longest repeats", "tokens", "where"], rows)


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Analyse the trie of a corpus.", no_args_is_help=True)
    group.command("stats")(stats)
    app.add_typer(group, name="trie")
