"""`mlx-triple generate`: continue a prompt."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mlx_triple.generation.sampling import Sampling

from .. import generate_options as options
from ..common import JsonFlag, console, emit_json


def generate(
    flags: typer.Context,
    run: options.Run,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Text to continue; - reads standard input.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    encoding: Annotated[str, typer.Option(help="Encoding of files and standard input.")] = "utf-8",
    max_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-tokens",
            "-m",
            help="Most tokens to generate; -1 for no limit.",
            show_default="256, or what fits the position table",
        ),
    ] = None,
    num_samples: Annotated[int, typer.Option("--num-samples", "-n", help="Samples, made as one batch.")] = 1,
    ignore_chat_template: Annotated[
        bool, typer.Option("--ignore-chat-template", help="Continue the raw text on a run trained on chats.")
    ] = False,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of text.")] = False,
    prefill_step_size: Annotated[int, typer.Option(help="Prompt tokens read at a time.")] = 2048,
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
    json: JsonFlag = False,
) -> None:
    """Continue a prompt, printing the text as it is made."""
    from mlx_triple import generation, load
    from mlx_triple.generation.decoder import open_context

    options.skip_transformers()
    model, tokenizer = load(run)
    text = options.read_prompt(prompt, prompt_file, encoding)
    options.announce_pause(model, max_tokens or generation.DEFAULT_MAX_TOKENS, num_samples > 1)

    def show_first(index: int, piece: str) -> None:
        if index == 0:
            options.write(piece)

    result = generation.complete(
        model,
        tokenizer,
        text,
        max_tokens=max_tokens,
        num_samples=num_samples,
        ignore_chat_template=ignore_chat_template,
        ignore_eos=ignore_eos,
        prefill_step_size=prefill_step_size,
        on_text=None if json else show_first,
        context=open_context(model, tokenizer, context, encoding),
        **options.sampling(flags),
    )
    if json:
        emit_json({**asdict(result.samples[0]), **asdict(result)})
    else:
        options.write("\n")
        for number, sample in enumerate(result.samples[1:], 2):
            options.write(f"--- sample {number} ---\n{sample.text}\n")
    console.print(
        f"prompt: {result.prompt_tokens:,} tokens, {result.prompt_tokens_per_second:,.0f} tokens/s | "
        f"generation: {sum(len(sample.tokens) for sample in result.samples):,} tokens, "
        f"{result.tokens_per_second:,.0f} tokens/s | peak memory: {result.peak_memory_bytes / 1e6:,.1f} MB"
        + (f" | seed: {result.seed}" if temp else "")
    )


def register(app: typer.Typer) -> None:
    app.command()(generate)
