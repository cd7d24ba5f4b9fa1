"""`mlx-triple serve`: an OpenAI-compatible server on a run."""

import contextlib
from typing import Annotated

import typer

from mlx_triple.generation import CACHE_BYTES

from .. import generate_options as options
from ..common import console


def serve(
    run: options.Run,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port; 0 takes a free one.")] = 8080,
    allowed_origins: Annotated[
        str,
        typer.Option(help="Origins of web pages that may call it, separated by commas.", show_default="none"),
    ] = "",
    temp: Annotated[float, typer.Option(help="Temperature of requests that give none.")] = 0.0,
    decode_concurrency: Annotated[int, typer.Option(help="Requests decoded as one batch.")] = 32,
    context: options.Context = None,
    encoding: Annotated[str, typer.Option(help="Encoding of --context.")] = "utf-8",
    prompt_cache_bytes: Annotated[
        int, typer.Option(help="Memory for the states of earlier prompts; 0 keeps none.")
    ] = CACHE_BYTES,
) -> None:
    """Serve a run through OpenAI's API."""
    from mlx_triple.serving import Server

    options.skip_transformers()
    origins = [origin.rstrip("/") for origin in allowed_origins.replace(",", " ").split()]
    server = Server(
        run,
        host,
        port,
        allowed_origins=origins,
        temp=temp,
        decode_concurrency=decode_concurrency,
        context=context,
        encoding=encoding,
        prompt_cache_bytes=prompt_cache_bytes,
    )
    with server, contextlib.suppress(KeyboardInterrupt):
        console.print(f"Serving {server.model_name} at {server.url} (Ctrl-C stops it)")
        options.announce_pause(server.engine.decoder.model)
        server.serve_forever()


def register(app: typer.Typer) -> None:
    app.command()(serve)
