"""Conversations in every usual layout (OpenAI's, MiniMind's, ShareGPT's, Alpaca's) as the same messages."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import UserError
from .source_file import first_surrogate

DEEPEST = 64  # levels of JSON in a tool or a call

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("input", "output"),
)
CHAT_FIELDS = (*_LISTS, *dict.fromkeys(name for pair in _PAIRS for name in pair))

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")


class Chat(NamedTuple):
    # Each has a `role` and a string as `content`, and may have `reasoning_content`, `tool_calls`, `weight`.
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    origin: str = "the prompt"  # for messages: the file and line
    unused: tuple[str, ...] = ()  # the row's fields that are no part of the conversation
    version: int = 2  # see `DataConfig.version`


def fold_names(row: Any) -> Any:
    """An object with its fields' names in lower case. A name that was so already wins."""
    if not isinstance(row, dict):
        return row
    folded = {str(name).strip().lower(): value for name, value in row.items()}
    return folded if len(folded) == len(row) else folded | {name: row[name] for name in folded if name in row}


def is_message(value: Any) -> bool:
    names = fold_names(value).keys() if isinstance(value, dict) else set()
    return {"role", "content"} <= names or {"from", "value"} <= names


def is_chat(row: dict[str, Any]) -> bool:
    return bool(_layout(row))


def _layout(row: dict[str, Any]) -> tuple[str, ...]:
    """The field that holds a row's messages, or the two that hold its request and reply, or none."""
    if row.keys().isdisjoint(CHAT_FIELDS):
        return ()
    for name in _LISTS:
        if row.get(name) not in (None, ""):
            return (name,)
    # The later pairs have everyday names, and beside a `text` they are only notes about it.
    for pair in _PAIRS[:2] if row.get("text") else _PAIRS:
        request, reply = map(row.get, pair)
        if reply is not None and (request or (reply and request == "" and pair in _PAIRS[:2])):
            return pair
    return ()


def to_chat(row: Any, origin: str = "the prompt") -> Chat:
    """A row, or a bare list of messages, as a chat. What cannot be read is refused by name."""
    row = _present(row if isinstance(row, dict) else {"messages": row}, keep_blank=True)
    layout = _layout(row)
    if len(layout) == 2:
        given = _exchange(row, *layout, origin)
    else:
        given = _list(row.pop(layout[0]), layout[0], origin) if layout else []
    if not given:
        raise UserError(f"{origin}: 'messages' must be a list of at least one message")
    messages = [_message(message, origin) for message in given]

    # MiniMind keeps the tools in a system message, which may say nothing else.
    holders = (row, *messages)
    lists = [_list(part.pop(name, []), name, origin) for part in holders for name in ("tools", "functions")]
    tools = [_tool(tool, origin) for tools in lists for tool in tools]
    if tools and messages[1:] and messages[0] == {"role": "system", "content": ""}:
        del messages[0]
    if system := row.pop("system", None) or row.pop("system_prompt", None):
        first = _message({"role": "system", "content": system}, origin)
        if messages[0]["role"] != "system":
            messages.insert(0, first)
        elif messages[0]["content"] != first["content"]:
            messages[0]["content"] = f"{first['content']}\n\n{messages[0]['content']}".strip()
    return Chat(messages, tools or None, origin, tuple(name for name, value in row.items() if value != ""))


def _present(fields: dict[str, Any], keep_blank: bool = False) -> dict[str, Any]:
    absent: list[Any] = [None] if keep_blank else [None, "", []]
    return {name: value for name, value in fold_names(fields).items() if value not in absent}


def _exchange(row: dict[str, Any], request: str, reply: str, origin: str) -> list[Any]:
    """The messages of a request and its reply, after Alpaca's `history`. Their fields leave `row`."""

    def turns(value: Any, field: str, role: str) -> list[Any]:
        if isinstance(value, str) and value.startswith('[{"role"'):  # messages in a table's cell
            with suppress(UserError):
                return _list(value, field, origin)
        if isinstance(value, list):
            return value
        return [{"role": role, "content": checked_text(_spelled(value), field, origin)}]

    messages = []
    for earlier in _list(row.pop("history", []), "history", origin):
        is_pair = isinstance(earlier, list) and len(earlier) == 2
        pair = zip(earlier, ("user", "assistant"), strict=True) if is_pair else [([earlier], "")]
        messages += [turn for value, role in pair for turn in turns(value, "history", role)]
    asked = row.pop(request)
    for name in ("input", "context"):
        if isinstance(asked, str) and isinstance(row.get(name), str) and (detail := row.pop(name)).strip():
            asked = f"{asked}\n\n{detail}"
    answer = row.pop(reply)
    unanswered = [{"role": "assistant", "weight": 0}] if answer == "" else []  # a blank cell teaches nothing
    return messages + turns(asked, request, "user") + (unanswered or turns(answer, reply, "assistant"))


def _spelled(value: Any) -> Any:
    """An answer such as 4 is text in a CSV file and a number in the same rows as JSON."""
    return json.dumps(value) if isinstance(value, int | float) else value


def _message(given: Any, origin: str) -> dict[str, Any]:
    fields = fold_names(given) if isinstance(given, dict) else {}
    said = fields.pop("content", None)
    said = fields.pop("value", None) if said is None else said
    fields = _present(fields)
    name = fields.pop("role", None) or fields.pop("from", None)
    if not isinstance(name, str):
        raise UserError(f"{origin}: each message must be an object with 'role' and 'content'")
    # Templates drop the messages whose role they do not know, and say nothing.
    if not (role := _ROLES.get(name.strip().lower())):
        raise UserError(f"{origin}: the role {name!r} is none of system, user, assistant, tool")
    if name.strip().lower() == "function_call":  # ShareGPT's way
        said, fields["tool_calls"] = "", said
    if said is None and role == "assistant":
        said = fields.pop("refusal", "")
    content, reasoning = _content(said, origin)
    message: dict[str, Any] = {"role": role, "content": content}
    given_reasoning = (checked_text(fields.pop(key), key, origin) for key in _REASONING if key in fields)
    if reasoning := "\n".join(dict.fromkeys(filter(None, [*given_reasoning, reasoning]))):
        message["reasoning_content"] = reasoning
    lists = [_list(fields.pop(key), key, origin) for key in ("tool_calls", "function_call") if key in fields]
    if calls := [_call(call, origin) for calls in lists for call in calls]:
        message["tool_calls"] = calls
    if fields.get("weight", 1) not in (0, 1):
        raise UserError(f"{origin}: a message's 'weight' is 0 or 1, not {fields['weight']!r}")
    return message | _checked(fields, "message", origin)


def _content(value: Any, origin: str) -> tuple[str, str]:
    """The text and the reasoning of a string, or of a list of typed parts."""
    if not isinstance(value, list):
        return checked_text(value, "content", origin), ""
    text: list[str] = []
    reasoning: list[str] = []
    for part in value:
        part = _present(part, keep_blank=True) if isinstance(part, dict) else {"text": part}
        kind = part.get("type", "text")
        if kind not in (*_TEXT_PARTS, *_REASONING):
            raise UserError(f"{origin}: a message has a part of type {kind!r}, and only text can be read")
        said = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        (text if kind in _TEXT_PARTS else reasoning).append(checked_text(said, "text", origin))
    return "".join(text), "".join(reasoning)


def _tool(tool: Any, origin: str, field: str = "tools") -> dict[str, Any]:
    """A tool or a call in OpenAI's form, which templates expect."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{origin}: each of '{field}' must be an object with a 'name'")
    outer = {"id": tool["id"]} if "id" in tool else {}
    function = {name: value for name, value in function.items() if name not in ("id", "type")}
    return _checked({**outer, "type": "function", "function": function}, field, origin)


def _call(given: Any, origin: str) -> dict[str, Any]:
    call = _tool(given, origin, "tool_calls")
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model may have written arguments that are not JSON
            arguments = json.loads(arguments)
    call["function"]["arguments"] = _checked(arguments, "tool_calls", origin)
    return call


def _list(value: Any, field: str, origin: str) -> list[Any]:
    """A list, which may be written as JSON in a string. One object alone is a list of one."""
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "[]")
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}: '{field}' is a string that cannot be read as JSON: {error}") from None
    if not isinstance(value, list | tuple | dict):
        raise UserError(f"{origin}: '{field}' must be a list")
    return [value] if isinstance(value, dict) else list(value)


def _checked(value: Any, field: str, origin: str, depth: int = 0) -> Any:
    if depth > DEEPEST:
        raise UserError(f"{origin}: '{field}' is nested more than {DEEPEST} deep")
    if isinstance(value, str):
        checked_text(value, field, origin)
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _checked(item, field, origin, depth + 1)
    return value


def checked_text(value: Any, field: str, origin: str) -> str:
    if not isinstance(value, str):
        kind = "null or missing" if value is None else f"of type {type(value).__name__}"
        raise UserError(f"{origin}: '{field}' must be a string, but is {kind}")
    if (bad := first_surrogate(value)) is not None:
        raise UserError(f"{origin}: '{field}' holds half a character, the lone surrogate {value[bad]!a}")
    return value
