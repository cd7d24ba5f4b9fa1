"""Chat templates: conversations as text, and where the replies lie in it."""

import json
import re
from bisect import bisect_left
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from ..errors import UserError

if TYPE_CHECKING:
    import jinja2

# For tokenizers that bring none. A reply ends with end-of-text, so that generation stops there.
PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ message['role'] + ':\\n' + (message['content'] or '') }}"
    "{% if 'tool_calls' in message and message['tool_calls'] %}{{ message['tool_calls'] | tojson }}"
    "{% endif %}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)

# Unicode noncharacters, which no text is meant to hold.
_STAND_IN = "\ufdd2\ufdd3"


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    origin: str = "the prompt"  # for messages: the file and line


class ChatTemplate:
    """A Hugging Face chat template, rendered in Jinja's sandbox with the helpers that they expect."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        try:
            return _compile(self.source).render(
                messages=chat.messages,
                tools=chat.tools,
                add_generation_prompt=add_generation_prompt,
                **self._special_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"{chat.origin}: the tokenizer's chat template failed: {error}") from error

    def reply_spans(self, chat: Chat, text: str) -> list[tuple[int, int]]:
        """The characters of `text`, the rendered chat, that each reply accounts for.

        Each is what changes when that reply is swapped for another. Comparing with a shorter chat would
        fail on the templates that write the last turn differently from the others.
        """
        spans = []
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                messages = list(chat.messages)
                messages[index] = {"role": "assistant", "content": _STAND_IN}
                before, _, after = self.render(chat._replace(messages=messages)).partition(_STAND_IN)
                start = _shared_length(before, text)
                tail = _shared_length(after[::-1], text[start:][::-1])
                spans.append((start, len(text) - tail))
        return spans


def _shared_length(first: str, second: str) -> int:
    """The length of the longest common beginning."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])


@cache
def _compile(source: str) -> "jinja2.Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    # A fixed date keeps a corpus's tokens the same from one day to the next.
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime(2026, 1, 1).strftime)
    # The `generation` block only marks replies for transformers, and writes its body as `with` does.
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))
