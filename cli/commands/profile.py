"""`mlx-triple profile`: compare the models' speed and memory."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ..common import (
    ARCH_HELP,
    MODEL_PANEL,
    DModel,
    Heads,
    JsonFlag,
    Layers,
    Size,
    StateDim,
    console,
    emit_json,
    parse_integers,
    print_table,
)


def profile(
    arch: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeat to compare; ratios are to the first. {ARCH_HELP}",
            show_default="transformer-modern, triple",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    seq_lens: Annotated[
        str | None,
        typer.Option(
            help="Lengths, separated by commas. In decode mode, the context that is prefilled and not timed.",
            show_default="64,512,4096 on a GPU; 64,256,1024 on a CPU; those that fit",
        ),
    ] = None,
    mode: Annotated[
        list[str] | None, typer.Option(help="forward, train or decode; repeatable.", show_default="forward")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Sequences at a time.", show_default="8 on a GPU; 2 on a CPU")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32 or bfloat16.")] = "float32",
    optimizer: Annotated[
        str | None, typer.Option(help="Every model's optimizer in train mode.", show_default="triple's")
    ] = None,
    repeats: Annotated[int, typer.Option(help="Samples of each model; the median is reported.")] = 5,
    match: Annotated[
        bool, typer.Option(help="Give the models equal parameters, and attention heads that MLX fuses.")
    ] = True,
    size: Size = None,
    d_model: DModel = None,
    layers: Layers = None,
    heads: Heads = None,
    state_dim: StateDim = None,
    vocab_size: Annotated[
        int | None, typer.Option(help="Vocabulary size.", show_default="259", rich_help_panel=MODEL_PANEL)
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw tokens/s by length into this image file.")] = None,
    json: JsonFlag = False,
) -> None:
    """Measure tokens/s and peak memory for each model and sequence length."""
    from mlx_triple import profiling
    from mlx_triple.models.cost import are_equal
    from mlx_triple.support import plots

    if plot:
        plots.check_plot_path(plot)
    measurements = profiling.profile(
        arch or profiling.DEFAULT_ARCHS,
        None if seq_lens is None else parse_integers(seq_lens, "--seq-lens"),
        mode or ["forward"],
        size=size,
        batch_size=batch_size,
        dtype=dtype,
        optimizer=optimizer,
        repeats=repeats,
        match=match,
        d_model=d_model,
        layers=layers,
        heads=heads,
        state_dim=state_dim,
        vocab_size=vocab_size,
    )
    rows = []
    with console.status("compiling and warming up") as status:
        for row in measurements:
            rows.append(row)
            status.update(f"measuring; {row.mode} at length {row.seq_len:,} is done")

    backends = " and ".join(dict.fromkeys(row.backend for row in rows))
    setting = f"batch {rows[0].batch_size}, {dtype}, {backends} backend"
    if json:
        emit_json([asdict(row) for row in rows])
    else:
        print_table(
            ["model", "params", "mode", "length", "tokens/s", "spread", "ratio", "peak MB"],
            [
                [
                    row.arch,
                    f"{row.parameters / 1e6:.3f}M",
                    row.mode,
                    f"{row.seq_len:,}",
                    f"{row.tokens_per_second:,.0f}",
                    f"{row.spread:.0%}",
                    f"{row.ratio:.2f}x",
                    f"{row.peak_memory_bytes / 1e6:,.1f}",
                ]
                for row in rows
            ],
        )
        console.print(f"{setting}; median of {repeats}; spread is the range of the samples over their median")
    counts = [row.parameters for row in rows]
    if not are_equal(counts):
        gap = max(counts) / min(counts) - 1
        console.print(f"The models are not of one size: their parameters differ by {gap:.0%}.")
    for name, reason in {row.arch: row.unfused_attention for row in rows if row.unfused_attention}.items():
        console.print(f"MLX does not fuse the attention of {name} here: {reason}.")
    if plot:
        profiling.plot(plot, rows, setting)
        console.print(f"plot: {plot}")


def register(app: typer.Typer) -> None:
    app.command()(profile)
