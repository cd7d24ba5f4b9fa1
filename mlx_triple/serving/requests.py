"""What a request asks for. A field is honoured, or refused by its name."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from ..data.chat import Chat, to_chat
from ..errors import UserError
from ..generation import fit_max_tokens, prompt_ids
from ..generation.sampling import WIDEST_WINDOW, Sampling

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.config import ModelConfig

MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_SAMPLING = {field.name for field in dataclasses.fields(Sampling)} - {"temp", "logit_bias"}
# These describe the caller, or a feature that is off, and change no reply.
_LABELS = {
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
    "num_draft_tokens",
}
# Accepted where they ask for what happens anyway.
_ONLY: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "service_tier": ["auto", "default"],
    "reasoning_effort": [],
    **{name: [[]] for name in ("tools", "functions")},
    **{name: [False] for name in ("echo", "store")},
    "draft_model": ["", "default_model"],
    **{name: [""] for name in ("suffix", "adapters")},
    **{name: [{}] for name in ("role_mapping", "chat_template_kwargs")},
}
_KINDS = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}


@dataclasses.dataclass(frozen=True)
class Request:
    chat: bool
    ids: list[int]
    sampling: Sampling
    limit: int
    stops: list[str]
    alternatives: int | None  # None asks for no logprobs
    stream: bool
    stream_usage: bool
    turns: Chat | None  # if `ids` came through the chat template


def parse(data: bytes, chat: bool, config: ModelConfig, tokenizer: Tokenizer, temp: float) -> Request:
    """`temp` is for a request that gives no temperature."""
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"the request body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise UserError("the request body must be a JSON object")
    # In OpenAI's API a null field means the default. Each field is taken out as it is read.
    body = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    _take(body, "model", str)  # one model answers to every name
    prompt = _take(body, "messages", list) if chat else _take(body, "prompt", str, list)
    asked = {name: _take(body, name, int) for name in ("max_tokens", "max_completion_tokens") if name in body}
    for name, value in asked.items():
        if value < 1:
            raise UserError(f"{name} must be 1 or more; got {value}")
    stream, options = _take(body, "stream", bool), _take(body, "stream_options", dict) or {}
    if unknown := [name for name, value in options.items() if value and name != "include_usage"]:
        raise UserError(f"stream_options.{unknown[0]} is not supported by this server")
    sampling, stops, alternatives = _sampling(body, config, temp), _stops(body), _alternatives(body, chat)
    for name, value in body.items():
        if value not in _ONLY.get(name, ()):
            only = f", except as {json.dumps(_ONLY[name][0])}" if _ONLY.get(name) else ""
            raise UserError(f"{name} is not supported by this server{only}")
    if chat and not prompt:
        raise UserError("messages must be a list of objects with a role and a content")
    turns = to_chat(prompt, "messages") if chat else None
    ids = _chat_ids(turns, tokenizer) if turns else _text_ids(prompt, tokenizer)
    limit = fit_max_tokens(config, len(ids), asked.get("max_completion_tokens", asked.get("max_tokens")))
    usage = bool(options.get("include_usage"))
    templated = turns if tokenizer.chat else None
    return Request(chat, ids, sampling, limit, stops, alternatives, bool(stream), usage, templated)


def sequel(turns: Chat, reply: str, config: ModelConfig, tokenizer: Tokenizer) -> list[int]:
    """How the conversation's next prompt will begin: with `reply`, and then a turn of the user's."""
    more = [{"role": "assistant", "content": reply}, {"role": "user", "content": "?"}]
    ids = tokenizer.encode_chat(turns._replace(messages=turns.messages + more))
    fit_max_tokens(config, len(ids), None)
    return ids


def _take(body: dict[str, Any], name: str, *kinds: type) -> Any:
    value = body.pop(name, None)
    if value is not None and type(value) not in kinds:
        raise UserError(f"{name} must be {' or '.join(_KINDS[kind] for kind in kinds)}")
    return value


def _sampling(body: dict[str, Any], config: ModelConfig, temp: float) -> Sampling:
    settings = {name: body.pop(name) for name in _SAMPLING & body.keys()}
    for name, value in settings.items():
        if name.endswith("_context_size") and type(value) is int and value == 0:
            settings[name] = WIDEST_WINDOW  # mlx-lm's way to ask for the whole text
    biases = _take(body, "logit_bias", dict) or {}
    ids = [int(token) if token.isdecimal() and len(token) < 12 else token for token in biases]
    biases = dict(zip(ids, biases.values(), strict=True))
    try:
        sampling = Sampling(temp=body.pop("temperature", temp), logit_bias=biases or None, **settings)
        sampling.check_vocabulary(config.vocab_size)
    except UserError as error:
        # The messages spell the settings as flags.
        subject, space, rest = str(error).partition(" must " if " must " in str(error) else " ")
        name = "temperature" if subject == "temp" else subject.replace("-", "_")
        raise UserError(name + space + rest) from None
    # To OpenAI a top_p of 0 keeps the likeliest token alone, where mlx-lm reads it as off.
    return dataclasses.replace(sampling, temp=0.0) if sampling.top_p == 0 else sampling


def _stops(body: dict[str, Any]) -> list[str]:
    stop = _take(body, "stop", str, list) or []
    stops = [stop] if isinstance(stop, str) else stop
    if len(stops) > MAX_STOPS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stops):
        raise UserError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters")
    return [text for text in stops if text]


def _alternatives(body: dict[str, Any], chat: bool) -> int | None:
    """A chat asks with a flag and a number. A completion asks with a number, or as a chat does."""
    wanted = _take(body, "logprobs", bool) if chat else _take(body, "logprobs", int, bool)
    name, count = "top_logprobs", _take(body, "top_logprobs", int)
    if count == -1:  # mlx-lm's default
        count = None
    if wanted is None or wanted is False:
        if count:
            raise UserError("top_logprobs needs logprobs to be true")
        return None
    if wanted is not True and count is None:
        name, count = "logprobs", wanted
    if not 0 <= (count or 0) <= MAX_ALTERNATIVES:
        raise UserError(f"{name} must be from 0 to {MAX_ALTERNATIVES}; got {count}")
    return count or 0


def _text_ids(prompt: Any, tokenizer: Tokenizer) -> list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise UserError("prompt holds half of a surrogate pair, which is no character") from None
    elif prompt is None or not all(type(token) is int for token in prompt):
        raise UserError("prompt must be one string or one list of token ids")
    return prompt_ids(tokenizer, prompt, chat=False)


def _chat_ids(chat: Chat, tokenizer: Tokenizer) -> list[int]:
    if tokenizer.chat:
        return tokenizer.encode_chat(chat)
    if any(message.get("tool_calls") for message in chat.messages):
        raise UserError("messages: tool_calls need a run that was trained on chats")
    # A model that was trained without a template has never seen roles, so it continues the text.
    return prompt_ids(tokenizer, "\n".join(message["content"] for message in chat.messages), chat=False)
