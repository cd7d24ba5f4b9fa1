"""`mlx-triple chat`: a conversation in the terminal."""

import contextlib
import importlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from mlx_triple.errors import UserError
from mlx_triple.generation.sampling import Sampling

from .. import generate_options as options
from ..common import console

if TYPE_CHECKING:
    from mlx_triple.generation.chat import Conversation

HELP = "/reset starts again, Ctrl-C drops a turn, and /exit or Ctrl-D leaves."


def chat(
    flags: typer.Context,
    run: options.Run,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    encoding: Annotated[str, typer.Option(help="Encoding of --context and of a pipe.")] = "utf-8",
    max_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-tokens",
            "-m",
            help="Most tokens in a reply; -1 for no limit.",
            show_default="1,024, or 256 on a run that never saw chats",
        ),
    ] = None,
    context: options.Context = None,
    temp: options.Temp = Sampling.temp,
    top_p: options.TopP = Sampling.top_p,
    top_k: options.TopK = Sampling.top_k,
    min_p: options.MinP = Sampling.min_p,
    min_tokens_to_keep: options.MinTokensToKeep = Sampling.min_tokens_to_keep,
    xtc_probability: options.XtcProbability = Sampling.xtc_probability,
    xtc_threshold: options.XtcThreshold = Sampling.xtc_threshold,
    repetition_penalty: options.RepetitionPenalty = Sampling.repetition_penalty,
    repetition_context_size: options.RepetitionContextSize = Sampling.repetition_context_size,
    seed: options.Seed = None,
) -> None:
    """Talk with a run. Without a terminal, each line of standard input is a turn."""
    from mlx_triple import load
    from mlx_triple.generation.chat import Conversation
    from mlx_triple.generation.decoder import open_context

    options.skip_transformers()
    model, tokenizer = load(run)
    index = open_context(model, tokenizer, context, encoding)
    conversation = Conversation(
        model, tokenizer, system=system, context=index, max_tokens=max_tokens, **options.sampling(flags)
    )
    if not tokenizer.chat:
        console.print(
            "This run never saw chats, so it continues your text and does not answer it. "
            "To teach it: mlx-triple train --init-from RUN --data chats.jsonl"
        )
    options.announce_pause(model)
    typed = sys.stdin is not None and sys.stdin.isatty()
    for line in _typed_lines() if typed else _piped_lines(encoding):
        if line.strip() == "/exit":
            break
        try:
            _turn(conversation, line)
        except (KeyboardInterrupt, UserError) as error:
            if not typed:
                raise
            console.print(f"error: {error}. {HELP}" if isinstance(error, UserError) else "\n(turn dropped)")


def _turn(conversation: "Conversation", line: str) -> None:
    if line.strip() == "/reset":
        conversation.reset()
        console.print("(new conversation)")
    elif line.strip() == "/help":
        console.print(HELP)
    elif line.strip():
        (reply,) = conversation.say(line, options.write).samples
        options.write("\n")
        if reply.finish_reason == "length":
            console.print(f"(cut at {len(reply.tokens):,} tokens; see --max-tokens)")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and a history
    console.print(HELP)
    while True:
        try:
            if sys.stdout.isatty():
                yield input(">> ")
            else:
                console.print(">> ", end="")
                yield input()
        except KeyboardInterrupt:
            console.print()
        except UnicodeDecodeError as error:
            console.print(f"error: that line is not {error.encoding} text; check the terminal's encoding")
        except EOFError:
            console.print()
            return


def _piped_lines(encoding: str) -> Iterator[str]:
    with options.decoding("standard input", encoding):
        for line in io.TextIOWrapper(sys.stdin.buffer, encoding) if sys.stdin else ():
            yield line.removeprefix("\ufeff").removesuffix("\n")


def register(app: typer.Typer) -> None:
    app.command()(chat)
