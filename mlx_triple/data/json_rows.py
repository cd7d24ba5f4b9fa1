"""The rows of a JSON file, one at a time: JSON Lines, or an array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import UserError
from .chat import is_chat, is_message

LONGEST_ROW = 1 << 28  # characters

_DECODE = json.JSONDecoder().raw_decode
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their BOMs
_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"')


def holds_rows(start: str, more: bool) -> bool:
    """Whether a file that begins with `start`, and goes on if there is `more`, is JSON rows.

    One object alone is more often settings or metadata, unless its fields are a row's.
    """
    if not (opening := _OPENING.match(start)):
        return False
    try:
        first, end = _DECODE(start, start.index("{"))
    except json.JSONDecodeError as error:
        return more and _ran_out(error) and bool(opening[1] or "\n" not in start.strip())
    except (ValueError, RecursionError):
        return True  # for `json_rows` to refuse
    rest = start[end:].lstrip()
    if opening[1]:
        return rest[:1] in (",", "]")
    return rest.startswith("{") or (not rest and ("text" in first or is_chat(first)))


def json_rows(name: str, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Each row with its origin. An array is its rows, unless they are messages, which make one chat."""
    cursor = _Cursor(name, blocks)
    while character := cursor.peek():
        if character != "[":
            yield cursor.take()
            continue
        origin, messages = cursor.origin, list[Any]()
        cursor.place += 1
        while (character := cursor.peek()) != "]":
            if not character:
                raise UserError(f"{origin}: broken JSON (the array that begins here is never closed)")
            row = cursor.take()
            if messages or is_message(row[1]):
                messages.append(row[1])
            else:
                yield row
        cursor.place += 1
        if messages:
            yield origin, messages


def _ran_out(error: json.JSONDecodeError) -> bool:
    """Whether more text could mend the error."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


class _Cursor:
    """A place in a text of which only the row at hand is in memory."""

    def __init__(self, name: str, blocks: Iterator[str]) -> None:
        self._name, self._blocks = name, blocks
        self._text, self.place = "", 0
        self._line, self._counted = 1, 0  # the line at a place in `_text`

    @property
    def origin(self) -> str:
        return f"{self._name}, line {self._count_lines()}"

    def peek(self) -> str:
        """Move to the next row or bracket, and give its first character: none at the end."""
        while True:
            self.place = _BETWEEN_ROWS.match(self._text, self.place).end()  # type: ignore[union-attr]
            if self.place < len(self._text) or not self._read_more():
                return self._text[self.place : self.place + 1]

    def take(self) -> tuple[str, Any]:
        origin = self.origin
        while True:
            try:
                value, self.place = _DECODE(self._text, self.place)
                return origin, value
            except json.JSONDecodeError as error:
                if len(self._text) - self.place > LONGEST_ROW:
                    raise UserError(f"{origin}: a row may hold at most {LONGEST_ROW:,} characters") from None
                offset = error.pos - self.place + 1
                if not (_ran_out(error) and self._read_more()):
                    problem = f"{error.msg.removesuffix(' at')} at character {offset:,} of the row"
                    raise UserError(f"{origin}: broken JSON ({problem})") from None
            except RecursionError:
                raise UserError(f"{origin}: the JSON is nested too deeply") from None
            except ValueError as error:  # a number of thousands of digits
                raise UserError(f"{origin}: broken JSON ({error})") from None

    def _count_lines(self) -> int:
        self._line += self._text.count("\n", self._counted, self.place)
        self._counted = self.place
        return self._line

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long row is parsed in linear time."""
        self._count_lines()
        parts, added = [self._text[self.place :]], 0
        for block in self._blocks:
            parts.append(block)
            if (added := added + len(block)) > len(parts[0]):
                break
        self._text, self.place, self._counted = "".join(parts), 0, 0
        return added > 0
