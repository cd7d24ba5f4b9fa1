"""mlx-lm's request handler, made to refuse a bad request before it reaches the shared generation thread."""

from __future__ import annotations

import ipaddress
import json
import logging
import math
import socket
from typing import Any

from mlx_lm import server

from ..errors import UserError
from ..generation import fit_max_tokens, prompt_ids
from ..generation.sampling import Sampling
from ..generation.streaming import printable
from .engine import Engine, Request

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
_LARGEST_PENALTY = 1_000_000

# The first two name other folders, the next two can replace the template, and the rest would be ignored.
_UNSUPPORTED = ("adapters", "draft_model", "chat_template_kwargs", "role_mapping", "tools", "echo", "suffix")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _BadRequest(Exception):
    """Not a ValueError, which mlx-lm would answer in a form whose message OpenAI's client does not show."""


class Handler(server.APIHandler):
    response_generator: Engine

    def parse_request(self) -> bool:
        """Let no web page in unless its origin is allowed. CORS alone would only hide the reply."""
        if not super().parse_request():
            return False
        settings = self.response_generator.cli_args
        origin = self.headers.get("Origin")
        if origin is not None and not {origin, "*"} & set(settings.allowed_origins):
            self._refuse(403, f"pages from {origin} are not allowed; see --allowed-origins")
            return False
        # A page can point its own name at 127.0.0.1, and then sends no Origin with a GET.
        host = self.headers.get("Host", "localhost")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if is_loopback(settings.host) and not is_loopback(name):
            self._refuse(403, f"this server answers only to localhost, not to {name}; see --host")
            return False
        return True

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length")
        if length is not None and not (length.isdecimal() and int(length) <= MAX_BODY_BYTES):
            self._refuse(413, f"Content-Length must be from 0 to {MAX_BODY_BYTES}")
            return
        try:
            super().do_POST()
        except _BadRequest as error:
            self._refuse(400, str(error))
        except UnicodeDecodeError:
            self._refuse(400, "the request body is not valid UTF-8")

    @property
    def body(self) -> Any:
        return self._body

    @body.setter
    def body(self, value: Any) -> None:
        """In OpenAI's API a null field means the default."""
        is_object = isinstance(value, dict)
        self._body = {name: item for name, item in value.items() if item is not None} if is_object else value

    def validate_model_parameters(self) -> None:
        """Check every field, encode the prompt and fit the request to the model."""
        try:
            super().validate_model_parameters()
            self._check_fields()
            self._ids = self._chat_ids() if "chat" in self.path else self._text_ids()
            asked = self.body.get("max_completion_tokens", self.body.get("max_tokens"))
            self.max_tokens = fit_max_tokens(self.response_generator.config, len(self._ids), asked)
        except ValueError as error:
            raise _BadRequest(str(error)) from None
        except (TypeError, KeyError, AttributeError, OverflowError) as error:
            raise _BadRequest(f"a field has the wrong form: {error!r}") from None

    def _check_fields(self) -> None:
        vocab_size = self.response_generator.config.vocab_size
        for name in _UNSUPPORTED:
            if self.body.get(name):
                raise UserError(f"{name} is not supported by this server")
        if self.body.get("n", 1) != 1:
            raise UserError("n must be 1; concurrent requests are batched")
        stop = self.body.get("stop", [])
        if not isinstance(stop, str | list) or not all(isinstance(word, str) for word in stop):
            raise UserError("stop must be a string or a list of strings")
        for name in ("repetition", "presence", "frequency"):
            if not abs(getattr(self, f"{name}_penalty")) <= _LARGEST_PENALTY:
                raise UserError(f"{name}_penalty must be at most {_LARGEST_PENALTY:,} in size")
            self._validate(f"{name}_context_size", int, max_val=2**31 - 1)
        for token, bias in (self.logit_bias or {}).items():
            if not (0 <= token < vocab_size and math.isfinite(bias)):
                raise UserError(f"logit_bias takes ids from 0 to {vocab_size - 1} and finite numbers")
        sampling = Sampling(
            temp=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            xtc_probability=self.xtc_probability,
            xtc_threshold=self.xtc_threshold,
            seed=self.seed,
        )
        self.temperature: float = sampling.temperature
        self.top_k: int = sampling.top_k_within(vocab_size)
        options = self.body.get("stream_options")
        self.stream_options = options if isinstance(options, dict) and options.get("include_usage") else None
        # One model answers to every name. The reply says which, and all requests can share a batch.
        self.requested_model = self.response_generator.cli_args.model

    def _text_ids(self) -> list[int]:
        prompt = self.body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (is_ids or isinstance(prompt, str)):
            raise UserError("prompt must be one string or one list of token ids")
        return prompt_ids(self.response_generator.tokenizer, prompt, chat=False)

    def _chat_ids(self) -> list[int]:
        messages = self.body.get("messages")
        if not (messages and isinstance(messages, list) and all(_is_message(item) for item in messages)):
            raise UserError("messages must be a list of objects with a role and a content")
        # This refuses anything but text, so mlx-lm is left with no image link to fetch.
        server.process_message_content(messages)
        tokenizer = self.response_generator.tokenizer
        if tokenizer.chat:
            return tokenizer.encode_chat(messages)
        # A model that was trained without a template has never seen roles, so it continues the text.
        return prompt_ids(tokenizer, "\n".join(message["content"] for message in messages), chat=False)

    def handle_completion(self, request: server.CompletionRequest, stop_words: list[str]) -> None:
        super().handle_completion(
            Request(**vars(request), ids=self._ids, abandoned=self._hung_up), stop_words
        )

    def _hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False

    def handle_models_request(self) -> None:
        """List the run alone, where mlx-lm lists the user's downloads and the run's full path."""
        entry = {"id": self.response_generator.cli_args.model, "object": "model", "created": self.created}
        listing = self.path.rstrip("/") == "/v1/models"
        self._reply(200, {"object": "list", "data": [entry]} if listing else entry)

    def _refuse(self, status: int, message: str) -> None:
        self._reply(status, {"error": {"message": message, "type": "invalid_request_error"}})

    def _reply(self, status: int, value: dict[str, Any]) -> None:
        self._set_completion_headers(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, format: str, *args: Any) -> None:
        logger.info("%s", printable(format % args))


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and isinstance(item.get("role"), str)
        and isinstance(item.get("content"), str | list)
    )
