"""A conversation that keeps its state between turns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import suppress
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
        self._sampling, self._system, self._max_tokens = Sampling.of(settings), system, max_tokens
        step = PREFILL_STEP_SIZE if tokenizer.chat else PLAIN_STEP
        self._decoder = Decoder(model, tokenizer, context, PromptCache(model, CACHE_BYTES), step)
        self._tokenizer = tokenizer
        self.reset()
        self._limit(self._encode(_NEXT))

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self.messages = [{"role": "system", "content": self._system}] if self._system else []
        self._read_ahead()

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Completion:
        """The reply. It and `text` join `messages`, unless the turn fails or is interrupted."""
        ids, sampling = self._encode(text), self._sampling
        if sampling.seed is not None:
            sampling = dataclasses.replace(sampling, seed=(sampling.seed + len(self.messages) // 2) % 2**64)
        show = (lambda _, piece: on_text(piece)) if on_text else None
        result = self._decoder.complete(ids, sampling, self._limit(ids), on_text=show)
        self.messages += [_user(text), {"role": "assistant", "content": result.samples[0].text}]
        self._read_ahead()
        return result

    def _read_ahead(self) -> None:
        """Read the turns so far as the next prompt will have them, so that it starts from their state."""
        model, ids = self._decoder.model, self._encode(_NEXT)
        with evaluation_mode(model), suppress(UserError):  # the next turn will say that there is no room
            self._limit(ids)
            self._decoder.read(ids).finish()

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer.chat:
            return self._tokenizer.encode_chat([*self.messages, _user(text)])
        lines = (turn["content"] + "\n" * (turn["role"] != "user") for turn in self.messages)
        return self._tokenizer.encode_prompt("".join(lines) + text)

    def _limit(self, ids: list[int]) -> int:
        default = REPLY_TOKENS if self._tokenizer.chat else DEFAULT_MAX_TOKENS
        return fit_max_tokens(self._decoder.model.config, len(ids), self._max_tokens, default)


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
