"""Continue a prompt. `generate`, `chat` and the server all decode through `decoder.Decoder`.

The command line imports this module for its defaults, so the rest is imported at the first call.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from ..errors import UserError
from ..support.terminal import printable
from .sampling import Sampling

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.config import ModelConfig
    from ..models.triple import LanguageModel
    from .decoder import Context
    from .prompts import PromptCache

__all__ = ["Completion", "Sample", "Sampling", "complete", "generate", "printable"]

DEFAULT_MAX_TOKENS = 256
PREFILL_STEP_SIZE = 2048
CACHE_BYTES = 256_000_000
MAX_SAMPLES = 1024
MAX_ATTENTION_PROMPT = 65_536

FinishReason = Literal["stop", "length"]


@dataclass
class Sample:
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # without the token that ended it
    finish_reason: FinishReason = "length"


@dataclass(frozen=True)
class Completion:
    samples: list[Sample]
    seed: int  # gives these samples again
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float  # of all samples together
    peak_memory_bytes: int
    cached_tokens: int  # of the prompt, which did not have to be read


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
    context: Context = None,
    cache: PromptCache | None = None,
    on_text: Callable[[int, str], None] | None = None,
    on_token: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> Completion:
    """Draw `num_samples` continuations as one batch. `settings` are the fields of `Sampling`.

    A prompt of text is encoded as the training text was, and one of ids is taken as it is. `context` is text
    for the phrase lookup: paths, or what `load_context` made of them. `cache` keeps the state of prompts for
    later ones that begin alike. `on_text` gets a sample's index and each piece of its text as it is made,
    and `on_token` the index and each id. The model's mode and MLX's random state are left as they were.
    """
    from .decoder import Decoder

    sampling = Sampling.of(settings)
    if not 1 <= num_samples <= MAX_SAMPLES:
        raise UserError(f"num-samples must be from 1 to {MAX_SAMPLES}; got {num_samples}")
    ids = prompt_ids(tokenizer, prompt, chat=not ignore_chat_template)
    limit = fit_max_tokens(model.config, len(ids), max_tokens)
    decoder = Decoder(model, tokenizer, context, cache, prefill_step_size)
    return decoder.complete(ids, sampling, limit, num_samples, ignore_eos, on_text, on_token)


def prompt_ids(tokenizer: Tokenizer, prompt: str | Sequence[int], *, chat: bool) -> list[int]:
    """The ids that the model reads. With `chat`, text goes through the chat template, if the run has one."""
    if isinstance(prompt, str):
        return tokenizer.encode_prompt(prompt, chat and tokenizer.chat)
    try:
        ids = [int(token) for token in prompt]
    except (TypeError, ValueError):
        raise UserError("a prompt is one text or one list of token ids") from None
    if not ids or not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
        raise UserError(f"a prompt of ids needs at least one, and each from 0 to {tokenizer.vocab_size - 1}")
    return ids


def fit_max_tokens(
    config: ModelConfig, prompt_tokens: int, max_tokens: int | None, default: int = DEFAULT_MAX_TOKENS
) -> int:
    """How many tokens to draw at most. None is the default and -1 no limit; both yield to a position table.

    A step runs ahead of the token that is shown, so prompt and continuation must fit the table together.
    """
    if max_tokens not in (None, -1) and not (isinstance(max_tokens, Integral) and max_tokens >= 1):
        raise UserError(f"max-tokens must be a whole number from 1, or -1 for no limit; got {max_tokens!r}")
    room = sys.maxsize if config.max_positions is None else config.max_positions - prompt_tokens
    if room < 1:
        raise UserError(
            f"the prompt's {prompt_tokens:,} tokens leave no room in this model's position table of "
            f"{config.max_positions:,}; shorten the prompt"
        )
    if config.attends and prompt_tokens > MAX_ATTENTION_PROMPT:
        raise UserError(
            f"the prompt has {prompt_tokens:,} tokens, and attention takes at most {MAX_ATTENTION_PROMPT:,}, "
            "since its time grows with the square of the length; shorten the prompt"
        )
    if max_tokens is None:
        return min(default, room)
    if max_tokens > room and config.max_positions is not None:
        raise UserError(
            f"{prompt_tokens:,} prompt tokens and {max_tokens:,} new ones run past this model's position "
            f"table of {config.max_positions:,}; ask for at most {room:,}"
        )
    return room if max_tokens == -1 else max_tokens
