"""Chat templates: conversations as text, where the replies lie in it, and what a template leaves out."""

import json
import re
from bisect import bisect_left
from datetime import datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import UserError
from . import format1
from .chat import Chat

if TYPE_CHECKING:
    import jinja2

# For tokenizers that bring none. A reply ends with end-of-text, so that generation stops there.
PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% if tools %}{{ 'tools:\\n' }}"
    "{% for tool in tools %}{{ tool.get('function', tool) | tojson }}{{ '\\n' }}{% endfor %}"
    "{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] + ':\\n' }}"
    "{% if message.get('reasoning_content') %}"
    "{{ '<think>' + message['reasoning_content'] + '</think>\\n' }}"
    "{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in message.get('tool_calls') or [] %}"
    "<tool_call>{{ call.get('function', call) | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)

# Unicode noncharacters, which no text is meant to hold.
_STAND_IN = "\ufdd2\ufdd3"
_USER, _REPLY = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _STAND_IN}


class ChatTemplate:
    """A Hugging Face chat template, rendered in Jinja's sandbox with the helpers that they expect."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source, self._special_tokens = source, special_tokens

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        source = self.source
        if chat.version == 1 and source == PLAIN_TEMPLATE:
            source = format1.PLAIN_TEMPLATE
        try:
            return _compile(source).render(
                messages=chat.messages,
                tools=chat.tools,
                add_generation_prompt=add_generation_prompt,
                **self._special_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"{chat.origin}: the tokenizer's chat template failed: {error}") from error

    def reply_span(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        """The characters of `text`, the rendered chat, that the reply at `index` accounts for.

        They are what changes when that reply is swapped for another. Comparing with a shorter chat would
        fail on the templates that write the last turn differently from the others.
        """
        messages = [*chat.messages[:index], _REPLY, *chat.messages[index + 1 :]]
        before, _, after = self.render(chat._replace(messages=messages)).partition(_STAND_IN)
        start = _shared_length(before, text)
        stop = len(text) - _shared_length(after[::-1], text[start:][::-1])
        if chat.version > 1 and index and self._opens_replies:
            prompt = self.render(chat._replace(messages=messages[:index]), add_generation_prompt=True)
            if text.startswith(prompt):
                start = min(start, len(prompt))
        return start, stop

    def omissions(self, chat: Chat, text: str) -> list[tuple[int, str]]:
        """What `text`, the rendered chat, lacks of it, with the index of each message: 0 for the tools."""
        found = [(0, "tools")] if chat.tools and "tools" in self._unwritten else []
        for index, message in enumerate(chat.messages):
            if message["role"] == "system" and message["content"].strip() not in text:
                found.append((index, "system messages"))
            if message["role"] == "tool" and "tool results" in self._unwritten:
                found.append((index, "tool results"))
            if message.get("tool_calls") and "tool calls" in self._unwritten:
                found.append((index, "tool calls"))
            if message.get("reasoning_content", "").strip() not in text:
                found.append((index, "reasoning"))
        return found

    def reads(self, field: str) -> bool:
        """Whether the template looks at a message's `field`."""
        return re.search(rf"[.'\"]{re.escape(field)}\b", self.source) is not None

    @cached_property
    def closings(self) -> list[str]:
        """What follows a reply: at the end of a chat, and before another turn."""
        chats = ([_USER, _REPLY], [_USER, _REPLY, _USER])
        return [self._try(messages).partition(_STAND_IN)[2] for messages in chats]

    @cached_property
    def _opens_replies(self) -> bool:
        """Whether the model has something to write before a reply's content, such as an empty thought."""
        return self._try([_USER], prompt=True) != self._try([_USER, _REPLY]).partition(_STAND_IN)[0]

    @cached_property
    def _unwritten(self) -> set[str]:
        """The parts of tool use that do not come out of the template."""
        schema = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": "probe0", "description": "", "parameters": schema}}
        call = {"id": "123456789", "type": "function", "function": {"name": "probe1", "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "tool", "content": "probe2"}
        text = self._try([_USER], [tool]) + self._try([_USER, calling])
        text += self._try([_USER, calling, result, _REPLY], [tool])
        parts = ("tools", "tool calls", "tool results")
        return {part for number, part in enumerate(parts) if f"probe{number}" not in text}

    def _try(self, messages: list[Any], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.render(Chat(messages, tools), prompt)
        except UserError:
            return ""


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
