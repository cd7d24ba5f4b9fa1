"""`mlx-triple tokenizer train`: make a SentencePiece tokenizer."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ..common import JsonFlag, console, emit_json, print_table


def train(
    out: Annotated[Path, typer.Option(help="A new folder, or a new .model file.")] = Path("tokenizer"),
    data: Annotated[
        list[str] | None,
        typer.Option(help="Files, folders, globs or data sets, as in train.", show_default="built-in text"),
    ] = None,
    vocab_size: Annotated[int, typer.Option(help="Pieces, 260 of them bytes and special tokens.")] = 4096,
    algorithm: Annotated[str, typer.Option(help="bpe or unigram.")] = "bpe",
    encoding: Annotated[str, typer.Option(help="Encoding of the text files.")] = "utf-8",
    text_field: Annotated[
        str | None, typer.Option(help="The column or field that holds the text, if that is ambiguous.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Chooses the sample of a large corpus.")] = 0,
    json: JsonFlag = False,
) -> None:
    """Train a lossless SentencePiece tokenizer on a corpus."""
    from mlx_triple.data.tokenizer_training import train_tokenizer

    with console.status("Reading") as status:

        def show(done: int, total: int) -> None:
            status.update(f"Reading, {done / total:.0%}" if done < total else "Learning pieces")

        trained = train_tokenizer(
            data or [],
            out,
            vocab_size,
            algorithm=algorithm,
            encoding=encoding,
            text_field=text_field,
            seed=seed,
            progress=show,
        )
    size = trained.tokenizer.vocab_size
    if size < vocab_size:
        console.print(f"The text is too short for {vocab_size:,} pieces; it gave {size:,}.")
    if json:
        emit_json(
            {
                "path": str(out),
                "vocab_size": size,
                "sample_bytes": trained.sample_bytes,
                "bytes_per_token": trained.bytes_per_token,
            }
        )
    else:
        rows = [
            ("pieces", f"{size:,}"),
            ("bytes learned from", f"{trained.sample_bytes:,}"),
            ("bytes a token", f"{trained.bytes_per_token:.2f}"),
        ]
        print_table(["", ""], rows)
    sources = [word for entry in data or [] for word in ("--data", entry)]
    sources += ["--encoding", encoding] if encoding != "utf-8" else []
    sources += ["--text-field", text_field] if text_field else []
    console.print("Next: " + shlex.join(["mlx-triple", "train", *sources, "--tokenizer", str(out)]))


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Make a tokenizer.", no_args_is_help=True)
    group.command("train")(train)
    app.add_typer(group, name="tokenizer")
