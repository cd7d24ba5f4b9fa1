"""A conversation that keeps its state between turns."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from ..evaluation import evaluation_mode
from . import DEFAULT_MAX_TOKENS, PREFILL_STEP_SIZE, Completion, fit_max_tokens
from .decoder import Context, Decoder
from .prompts import PromptCache
from .sampling import Sampling

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.triple import LanguageModel

REPLY_TOKENS = 1024
# Plain text has no token that ends a turn, so its state is kept this often.
PLAIN_STEP = 128
CACHE_BYTES = 1_000_000_000
_NEXT = "?"  # stands for the user's next turn
_MARGIN = 2  # tokens before a turn's text that could merge with it

Message = dict[str, str]


class Conversation:
    """`settings` are the fields of `Sampling`. A run that never saw chats continues the text of the turns."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        context: Context = None,
        max_tokens: int | None = None,
        **settings: Any,
    ) -> None:
        self._sampling, self._max_tokens, self._tokenizer = Sampling.of(settings), max_tokens, tokenizer
        self._opening = [{"role": "system", "content": system}] if system else []
        step = PREFILL_STEP_SIZE if tokenizer.chat else PLAIN_STEP
        self._decoder = Decoder(model, tokenizer, context, PromptCache(model, CACHE_BYTES), step)
        self._first = self._encode(self._opening, _NEXT)
        self._limit(self._first)
        self.reset()

    @property
    def messages(self) -> list[Message]:
        """A copy of the conversation so far."""
        return [dict(message) for message in self._messages]

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._settle(self._opening)

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Completion:
        """The reply. It and `text` join `messages`, unless the turn fails or is interrupted."""
        ids, sampling = self._prompt(text), self._sampling
        if sampling.seed is not None:
            sampling = dataclasses.replace(sampling, seed=(sampling.seed + len(self._messages) // 2) % 2**64)
        show = (lambda _, piece: on_text(piece)) if on_text else None
        result = self._decoder.complete(ids, sampling, self._limit(ids), on_text=show)
        self._settle([*self._messages, _user(text), {"role": "assistant", "content": result.samples[0].text}])
        return result

    def _settle(self, messages: list[Message]) -> None:
        """Encode and read the turns as the next prompt will have them, so that it starts from their state."""
        ids = self._encode(messages, _NEXT)
        with evaluation_mode(self._decoder.model), suppress(UserError):  # the next turn will name the limit
            self._limit(ids)
            self._decoder.read(ids).finish()
        self._messages, self._next = messages, ids

    def _prompt(self, text: str) -> list[int]:
        """Where the template writes this turn as it would a first one, the others need no encoding again."""
        alone = self._encode(self._opening, text)
        same = sum(1 for _ in takewhile(bool, map(operator.eq, alone, self._first)))
        replaced = len(self._first) - same
        if replaced and self._first[-replaced - _MARGIN :] == self._next[-replaced - _MARGIN :]:
            return self._next[:-replaced] + alone[same:]
        return self._encode(self._messages, text)

    def _encode(self, messages: list[Message], text: str) -> list[int]:
        if self._tokenizer.chat:
            return self._tokenizer.encode_chat([*messages, _user(text)])
        lines = (turn["content"] + "\n" * (turn["role"] != "user") for turn in messages)
        return self._tokenizer.encode_prompt("".join(lines) + text)

    def _limit(self, ids: list[int]) -> int:
        default = REPLY_TOKENS if self._tokenizer.chat else DEFAULT_MAX_TOKENS
        return fit_max_tokens(self._decoder.model.config, len(ids), self._max_tokens, default)


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
