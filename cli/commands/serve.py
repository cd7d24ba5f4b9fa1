"""`mlx-triple serve`: an OpenAI-compatible server on a run."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from ..common import console


def serve(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port; 0 takes a free one.")] = 8080,
    allowed_origins: Annotated[
        str,
        typer.Option(help="Origins of web pages that may call it, separated by commas.", show_default="none"),
    ] = "",
    temp: Annotated[float, typer.Option(help="Temperature of requests that give none.")] = 0.0,
    decode_concurrency: Annotated[int, typer.Option(help="Requests decoded as one batch.")] = 32,
) -> None:
    """Serve a run with mlx-lm's OpenAI-compatible server."""
    from mlx_triple.serving import Server

    origins = [origin.rstrip("/") for origin in allowed_origins.replace(",", " ").split()]
    server = Server(
        run, host, port, allowed_origins=origins, temp=temp, decode_concurrency=decode_concurrency
    )
    with server, contextlib.suppress(KeyboardInterrupt):
        console.print(f"Serving {server.model_name} at {server.url} (Ctrl-C stops it)")
        server.serve_forever()


def register(app: typer.Typer) -> None:
    app.command()(serve)
