"""mlx-lm's generation thread, tied to one model that is already loaded and to this package's tokenizer."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.generate import TextStateMachine
from mlx_lm.models.cache import LRUPromptCache
from mlx_lm.tokenizer_utils import StreamingDetokenizer, TokenizerWrapper

from ..generation.streaming import TextStream

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.triple import LanguageModel

# How long the batch runs before new requests join it. mlx-lm's half second outlasts a small model's reply.
ADMISSION_SECONDS = 0.01


@dataclass
class Request(server.CompletionRequest):
    ids: list[int]  # the prompt, encoded
    abandoned: Callable[[], bool]  # whether the client has hung up


class _TokenizerView:
    """The little of a transformers tokenizer that mlx-lm's server uses."""

    # The handler applies the template, so requests arrive as ids.
    chat_template = apply_chat_template = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.source = tokenizer
        self.eos_token_id = tokenizer.eos_id

    def get_vocab(self) -> dict[str, int]:
        # mlx-lm looks here for reasoning markers, and would move the text between them out of the reply.
        return {}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.source.encode(text)

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self.source.token_bytes(token).decode(errors="backslashreplace") for token in ids]


class _Detokenizer(StreamingDetokenizer):
    """`TextStream` behind mlx-lm's interface. mlx-lm's own drop a leading space and garble byte 0."""

    def __init__(self, view: _TokenizerView) -> None:
        self._tokenizer = view.source

    def reset(self) -> None:
        self._stream = TextStream(self._tokenizer)
        self._pending = ""

    def add_token(self, token: int) -> None:
        self._pending += self._stream.add(token)

    def finalize(self) -> None:
        self._pending += self._stream.finish()

    @property
    def last_segment(self) -> str:
        segment, self._pending = self._pending, ""
        return segment


class _OneModel(server.ModelProvider):
    """Never reads a folder or the Hub, whatever a request names."""

    model_key: Any
    model: Any
    tokenizer: Any

    def __init__(self, settings: Namespace, model: LanguageModel, tokenizer: Tokenizer) -> None:
        super().__init__(settings)
        self.model_key = (settings.model, None, None)
        # A lazy array cannot be evaluated in another thread than the one that made it.
        mx.eval(model.state)
        self.model = model
        self.tokenizer = TokenizerWrapper(_TokenizerView(tokenizer), _Detokenizer)
        self.is_batchable = True

    def load(self, *names: Any, **more: Any) -> tuple[LanguageModel, TokenizerWrapper]:
        return self.model, self.tokenizer


class _PromptCache(LRUPromptCache):
    """Always leaves a token to read: given a prompt that is cached whole, mlx-lm's thread dies."""

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        cache, rest = super().fetch_nearest_cache(model, tokens[:-1])
        return cache, rest + tokens[-1:]


class Engine(server.ResponseGenerator):
    """Batches each `Request` with those that are running. The thread starts at once."""

    def __init__(self, settings: Namespace, model: LanguageModel, tokenizer: Tokenizer) -> None:
        self.config = model.config
        self.tokenizer = tokenizer
        super().__init__(_OneModel(settings, model, tokenizer), _PromptCache(settings.prompt_cache_size))
        self._time_budget = server.TimeBudget(ADMISSION_SECONDS)

    def _run_generate(self) -> None:
        super()._run_generate()
        # Left to the thread's exit, MLX's clean-up races with the interpreter's and aborts the process.
        mx.clear_streams()

    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> tuple[Any, ...]:
        return request.ids, [request.ids[:]], ["assistant"], "normal", None

    def generate(
        self, request: Any, generation_args: Any, progress_callback: Callable[[int, int], None] | None = None
    ) -> tuple[Any, Iterator[server.Response]]:
        # mlx-lm matches a stop string by its ids, and so misses one that ends inside a longer token.
        context, responses = super().generate(
            request, replace(generation_args, stop_words=[]), progress_callback
        )
        return context, _until_stop(self._while_wanted(responses, request), generation_args.stop_words)

    def _while_wanted(
        self, responses: Iterator[server.Response], request: Request
    ) -> Iterator[server.Response]:
        """mlx-lm would finish a reply that nobody waits for, holding up other requests and the shutdown."""
        for response in responses:
            if self._stop or request.abandoned():
                raise ConnectionAbortedError
            yield response


def _until_stop(responses: Iterator[server.Response], stop_words: list[str]) -> Iterator[server.Response]:
    """End the responses before the first stop string, holding back text that may begin one."""
    state = TextStateMachine({"normal": [(word, None) for word in stop_words]}).make_state()
    for response in responses:
        state, text, name = TextStateMachine.step(state, response.text)
        stopped = name is None
        if response.finish_reason and not stopped:
            text += TextStateMachine.flush(state)[1]
        # The handler discards the text of a response marked "stop", and reports "stop" for an unmarked end.
        reason = "length" if response.finish_reason == "length" and not stopped else None
        yield replace(response, text=text, finish_reason=reason)
        if stopped:
            return
