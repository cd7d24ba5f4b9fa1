"""What each row of a file is: a chat, or a text in one of its fields."""

import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ..errors import UserError
from .chat import CHAT_FIELDS, Chat, checked_text, fold_names, is_chat, to_chat

logger = logging.getLogger(__name__)

FIELDS = ("text", *CHAT_FIELDS)
ROWS_SAMPLED = 100
_USUAL_TEXT_FIELDS = ("content", "body")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/%+-]*")


def read_rows(name: str, rows: Iterator[tuple[str, Any]], text_field: str | None) -> Iterator[str | Chat]:
    """`rows` come with their origins. `text_field` is in lower case, as all fields' names are read."""
    rows = ((origin, fold_names(row)) for origin, row in rows if row or row == 0)
    first = list(islice(rows, ROWS_SAMPLED))
    field = text_field or _only_text_field(name, [row for _, row in first])
    for origin, row in chain(first, rows):
        if isinstance(row, str):
            yield checked_text(row, "text", origin)
        elif not isinstance(row, dict | list):
            raise UserError(f'{origin}: a row must be one JSON object, such as {{"text": "..."}}')
        elif isinstance(row, list) or (not field and is_chat(row)):
            yield to_chat(row, origin)
        elif (text := row.get(field or "text")) is not None:
            yield checked_text(text, field or "text", origin)
        elif empty := [key for key in ([field] if field else FIELDS) if key in row and row[key] is None]:
            raise UserError(f"{origin}: '{empty[0]}' is null")
        elif field:
            raise UserError(f"{origin}: expected {field!r}, but found {_listed(row)}")
        elif {row[key] == "" for key in FIELDS if key in row} != {True}:  # not just a chat's blank cells
            raise _no_field(origin, row)


def _only_text_field(name: str, rows: list[Any]) -> str | None:
    """In rows of no known kind, the field that alone can be the text."""
    if not rows or any(not isinstance(row, dict) or "text" in row or is_chat(row) for row in rows):
        return None
    values: dict[str, list[str]] = {}
    for key, value in chain.from_iterable(row.items() for row in rows):
        if key in FIELDS or (isinstance(value, list) and value and isinstance(value[0], dict)):
            return None  # half a chat, or rows inside a row: any text beside them is not the data
        # Text inside a list or an object cannot be read, but it keeps an id beside it from being chosen.
        for text in _strings(value):
            if not _NUMBER_OR_DATE.fullmatch(text):
                values.setdefault(key, []).append(text)
    usual = [key for key in values if key in _USUAL_TEXT_FIELDS]
    prose = [key for key in values if any(map(_is_prose, values[key]))]
    choices = prose or list(values)
    # A title or an author beside the body is no rival, but a summary would be.
    if usual and not set(prose) - {*usual, "title", "author", "name", "meta", "metadata"}:
        choices = usual
    if len(choices) > 1:
        raise UserError(f"{name}: the text could be any of {_listed(choices)}; name it with --text-field")
    if choices:
        logger.info("%s: the text is in %r; --text-field names another field.", name, choices[0])
    return choices[0] if choices else None


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            pending += islice(item.values() if isinstance(item, dict) else item, ROWS_SAMPLED)


def _is_prose(value: str) -> bool:
    return sum(word[0].isalpha() for word in value[:200].split()) > 2 or (
        len(value) > 8 and not value.isascii()
    )


def _listed(names: Any) -> str:
    return ", ".join(map(repr, islice(names, 20)))


def _no_field(origin: str, row: dict[str, Any]) -> UserError:
    return UserError(
        f"{origin}: expected 'text', 'messages', 'conversations', 'instruction' and 'output', or 'prompt' "
        f"and 'completion', but found {_listed(row)}; --text-field names another field as the text"
    )
