"""`mlx-triple info`: the shape and costs of a run or a preset."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from mlx_triple.errors import UserError

from ..common import (
    MODEL_PANEL,
    Arch,
    DModel,
    Heads,
    JsonFlag,
    Layers,
    Size,
    StateDim,
    emit_json,
    print_table,
)


def info(
    run: Annotated[
        Path | None, typer.Argument(help="A run folder or Hub id; leave it out for a preset.")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Length for the cache and FLOPs.", show_default="the training length")
    ] = None,
    arch: Arch = None,
    size: Size = None,
    d_model: DModel = None,
    layers: Layers = None,
    heads: Heads = None,
    state_dim: StateDim = None,
    vocab_size: Annotated[
        int | None,
        typer.Option(help="Vocabulary size.", show_default="259, bytes", rich_help_panel=MODEL_PANEL),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Print the shape, parameters, cache bytes and forward FLOPs of a run or a preset."""
    from mlx_triple.measuring.info import describe_preset, describe_run

    shape = {
        "d_model": d_model,
        "layers": layers,
        "heads": heads,
        "state_dim": state_dim,
        "vocab_size": vocab_size,
    }
    if run is None:
        facts = describe_preset(arch or "triple", size, seq_len, **shape)
    elif given := [
        name for name, value in {"arch": arch, "size": size, **shape}.items() if value is not None
    ]:
        raise UserError(f"--{given[0].replace('_', '-')} describes a preset; a run has its own shape")
    else:
        facts = describe_run(run, seq_len)
    if json:
        emit_json(facts)
        return
    length, growth, bits = facts["seq_len"], facts["cache_bytes_per_token"], facts.get("quantization_bits")
    has_state = facts["mixer"] not in ("attention", "rotary") or facts["side_layer"]
    rows = [
        ("architecture", facts["arch"]),
        ("width", facts["d_model"]),
        ("layers", facts["layers"]),
        ("heads", facts["heads"]),
        ("state size", facts["state_dim"] if has_state else "none"),
        ("vocabulary", f"{facts['vocab_size']:,}"),
        ("longest text", f"{facts['max_positions']:,} tokens" if facts["max_positions"] else "no limit"),
        ("parameters", f"{facts['parameters']:,}"),
        (f"weights ({bits}-bit)" if bits else "weights", decimal(facts["weight_bytes"])),
        (f"cache at {length:,} tokens", decimal(facts["cache_bytes"])),
        ("cache growth a token", decimal(growth) if growth else "none"),
        (f"forward FLOPs, {length:,} tokens", f"{facts['forward_flops']:,}"),
        ("forward FLOPs a token", f"{facts['forward_flops_per_token']:,}"),
    ]
    print_table(["", ""], rows)


def register(app: typer.Typer) -> None:
    app.command()(info)
