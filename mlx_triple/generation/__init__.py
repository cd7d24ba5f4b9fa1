"""Continue a prompt, with mlx-lm's generation loops and samplers.

MLX and mlx-lm are imported at the first call, so that --help is quick.
"""

from __future__ import annotations

import itertools
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ..errors import UserError
from .sampling import Sampling
from .streaming import TextStream, printable

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.config import ModelConfig
    from ..models.triple import LanguageModel

__all__ = ["Completion", "Sample", "Sampling", "complete", "generate", "printable"]

DEFAULT_MAX_TOKENS = 256
PREFILL_STEP_SIZE = 2048
MAX_SAMPLES = 1024


@dataclass
class Sample:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the end-of-text token
    finish_reason: Literal["stop", "length"] = "length"


@dataclass(frozen=True)
class Completion:
    samples: list[Sample]
    seed: int  # gives these samples again
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float  # of all samples together
    peak_memory_bytes: int


def generate(model: LanguageModel, tokenizer: Tokenizer, prompt: str = "", **options: Any) -> str:
    """The text that continues `prompt`. `options` are the keywords of `complete`."""
    return complete(model, tokenizer, prompt, **options).samples[0].text


def complete(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: str | Sequence[int] = "",
    *,
    max_tokens: int | None = None,
    num_samples: int = 1,
    ignore_chat_template: bool = False,
    ignore_eos: bool = False,
    prefill_step_size: int = PREFILL_STEP_SIZE,
    on_text: Callable[[int, str], None] | None = None,
    on_token: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Completion:
    """Draw `num_samples` continuations as one batch. `settings` are the fields of `Sampling`.

    A prompt of text is encoded as the training text was, and one of ids is taken as it is. `on_text` gets
    a sample's index and each piece of its text as it is made, and `on_token` the index and each id. The
    model's mode and MLX's random state are left as they were found.
    """
    import mlx.core as mx

    from ..evaluation import evaluation_mode
    from .step import draw_many, draw_one, seeded

    sampling = Sampling(**settings)
    if not 1 <= num_samples <= MAX_SAMPLES:
        raise UserError(f"num-samples must be from 1 to {MAX_SAMPLES}; got {num_samples}")
    if prefill_step_size < 1:
        raise UserError(f"prefill-step-size must be 1 or more; got {prefill_step_size}")
    ids = prompt_ids(tokenizer, prompt, chat=not ignore_chat_template)
    limit = fit_max_tokens(model.config, len(ids), max_tokens)
    stop = None if ignore_eos else tokenizer.eos_id
    options = {
        "sampler": sampling.sampler(model.config.vocab_size, xtc_special_tokens(tokenizer)),
        "logits_processors": sampling.logits_processors(),
        "prefill_step_size": prefill_step_size,
        "max_tokens": limit,
    }
    seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
    samples = [Sample() for _ in range(num_samples)]
    streams = [TextStream(tokenizer) for _ in samples]
    pieces: list[list[str]] = [[] for _ in samples]

    def emit(index: int, text: str) -> None:
        pieces[index].append(text)
        if text and on_text:
            on_text(index, text)

    draws = draw_one(model, ids, stop, options)
    if num_samples > 1:
        draws = draw_many(model, ids, stop, options, num_samples)
    with evaluation_mode(model), seeded(seed), closing(draws):
        started = time.perf_counter()
        first = next(draws)
        prefilled = time.perf_counter()
        for index, token in itertools.chain([first], draws):
            if token == stop:
                samples[index].finish_reason = "stop"
            else:
                samples[index].tokens.append(token)
                if on_token:
                    on_token(index, token)
                emit(index, streams[index].add(token))
        finished = time.perf_counter()
    for index, sample in enumerate(samples):
        emit(index, streams[index].finish())
        sample.text = "".join(pieces[index])
    drawn = sum(len(sample.tokens) for sample in samples)
    # The first step's time is the prompt's, so its tokens count only when there are no others.
    later = sum(max(len(sample.tokens) + (sample.finish_reason == "stop") - 1, 0) for sample in samples)
    rate = later / (finished - prefilled) if later else drawn / (finished - started)
    return Completion(samples, seed, len(ids), len(ids) / (prefilled - started), rate, mx.get_peak_memory())


def prompt_ids(tokenizer: Tokenizer, prompt: str | Sequence[int], *, chat: bool) -> list[int]:
    """The ids that the model reads. With `chat`, text goes through the chat template, if the run has one."""
    if isinstance(prompt, str):
        return tokenizer.encode_prompt(prompt, chat and tokenizer.chat)
    ids = [int(token) for token in prompt]
    if not ids or not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
        raise UserError(f"a prompt of ids needs at least one, and each from 0 to {tokenizer.vocab_size - 1}")
    return ids


def xtc_special_tokens(tokenizer: Tokenizer) -> list[int]:
    return [*tokenizer.encode("\n"), tokenizer.eos_id]


def fit_max_tokens(config: ModelConfig, prompt_tokens: int, max_tokens: int | None) -> int:
    """How many tokens to draw at most. None is the default and -1 no limit; both yield to a position table.

    mlx-lm feeds the last token back as well, so prompt and continuation must fit the table together.
    """
    if max_tokens is not None and max_tokens < 1 and max_tokens != -1:
        raise UserError(f"max-tokens must be 1 or more, or -1 for no limit; got {max_tokens}")
    room = sys.maxsize if config.max_positions is None else config.max_positions - prompt_tokens
    if room < 1:
        raise UserError(
            f"the prompt's {prompt_tokens:,} tokens leave no room in this model's position table of "
            f"{config.max_positions:,}; shorten the prompt"
        )
    if max_tokens is None:
        return min(DEFAULT_MAX_TOKENS, room)
    if max_tokens > room and config.max_positions is not None:
        raise UserError(
            f"{prompt_tokens:,} prompt tokens and {max_tokens:,} new ones run past this model's position "
            f"table of {config.max_positions:,}; ask for at most {room:,}"
        )
    return room if max_tokens == -1 else max_tokens
