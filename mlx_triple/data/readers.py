"""Files as documents, read a little at a time."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from ..errors import UserError
from .chat import Chat
from .sources import Source

# A text comes as consecutive blocks, which must be used up before the next document is asked for.
Document = Iterable[str] | Chat
Progress = Callable[[int, int], None]  # bytes read, bytes in all

BLOCK_CHARACTERS = 1 << 18
_FIELDS = ("messages", "prompt", "completion", "text", "tools")
_ROLES = ("system", "user", "assistant", "tool")

# Undecodable bytes become a lone surrogate, which no valid text holds, so that their line can be named.
_MARK_UNDECODABLE = "mlx_triple.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


class Reader:
    """The documents of some files, in order."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._finished = 0
        self._file: IO[bytes] | None = None
        self.total_bytes = sum(source.path.stat().st_size for source in sources)

    @property
    def bytes_read(self) -> int:
        return self._finished + (self._file.tell() if self._file and not self._file.closed else 0)

    def __iter__(self) -> Iterator[Document]:
        for source in self._sources:
            with source.path.open("rb") as self._file:
                if source.format == "text":
                    yield _decoded(source, self._file, lambda text: text.read(BLOCK_CHARACTERS))
                elif source.format == "jsonl":
                    yield from _json_lines(source, self._file)
                elif source.format == "lines":
                    # The Hub's copy of WikiText stores its blank lines, " \n", as empty rows.
                    yield (row["text"] or " \n" for row in _parquet_rows(source, self._file))
                else:
                    for number, row in enumerate(_parquet_rows(source, self._file), 1):
                        yield _document(row, f"{source.name}, row {number}")
            self._finished += source.path.stat().st_size


def _decoded(source: Source, file: IO[bytes], read: Callable[[io.TextIOWrapper], str]) -> Iterator[str]:
    """The successive results of `read`, with no BOM and with every line ending as LF."""
    binary: Any = gzip.GzipFile(fileobj=file) if source.gzipped else file
    line, first = 1, True
    try:
        with io.TextIOWrapper(binary, source.encoding, _MARK_UNDECODABLE) as text:
            while block := read(text):
                if (bad := _first_surrogate(block)) is not None:
                    line += block.count("\n", 0, bad)
                    raise UnicodeError
                yield block.removeprefix("\ufeff") if first else block
                line, first = line + block.count("\n"), False
    except UnicodeError:
        raise UserError(
            f"{source.name}, line {line}: not valid {source.encoding}; "
            "if this is text, name its encoding with --encoding, such as utf-16 or cp1252"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{source.name} is not a whole gzip file: {error}") from error


def _first_surrogate(text: str) -> int | None:
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _json_lines(source: Source, file: IO[bytes]) -> Iterator[Document]:
    # `readline` ends a line at LF alone, where `splitlines` would also end it at U+2028.
    for number, line in enumerate(_decoded(source, file, io.TextIOWrapper.readline), 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their BOMs
        if not line or line.isspace():
            continue
        origin = f"{source.name}, line {number}"
        try:
            row = json.loads(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            raise UserError(
                f"{origin}: broken JSON ({error.msg}: column {error.pos + 1}); each line must be one object"
            ) from None
        yield _document(row, origin)


def _parquet_rows(source: Source, file: IO[bytes]) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = [name for name in _FIELDS if name in names]
        if not columns:
            raise _no_field(source.name, names)
        for batch in table.iter_batches(256, columns=columns, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{source.name} is not a readable Parquet file: {error}") from error


def _no_field(origin: str, names: Iterable[str]) -> UserError:
    found = ", ".join(map(repr, names)) or "nothing"
    return UserError(
        f"{origin}: expected 'text', 'messages', or 'prompt' and 'completion', but found {found}"
    )


def _document(row: Any, origin: str) -> Document:
    if not isinstance(row, dict):
        raise UserError(f'{origin}: each line must be one JSON object, such as {{"text": "..."}}')
    if row.get("messages") is not None:
        messages = row["messages"]
    elif row.get("prompt") is not None and row.get("completion") is not None:
        messages = _turns(row, "prompt", "user", origin) + _turns(row, "completion", "assistant", origin)
    elif row.get("text") is not None:
        return (_string(row["text"], "text", origin),)
    elif empty := [name for name in _FIELDS[:4] if name in row and row[name] is None]:
        raise UserError(f"{origin}: '{empty[0]}' is null")
    else:
        raise _no_field(origin, row)
    if not isinstance(messages, list) or not messages:
        raise UserError(f"{origin}: 'messages' must be a list of at least one message")
    return Chat([_message(message, origin) for message in messages], row.get("tools"), origin)


def _turns(row: dict[str, Any], field: str, role: str, origin: str) -> list[Any]:
    value = row[field]
    return value if isinstance(value, list) else [{"role": role, "content": _string(value, field, origin)}]


def _message(message: Any, origin: str) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise UserError(f"{origin}: each message must be an object with 'role' and 'content'")
    # Parquet gives every message the fields of all the others, as nulls.
    message = {name: value for name, value in message.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(_string(part["text"], "text", origin) for part in content)
    # Templates drop the messages whose role they do not know, and say nothing.
    role = _string(message.get("role"), "role", origin).strip().lower().replace("developer", "system")
    if role not in _ROLES:
        raise UserError(f"{origin}: the role {message['role']!r} is none of {', '.join(_ROLES)}")
    return {**message, "role": role, "content": _string(content, "content", origin)}


def _string(value: Any, field: str, origin: str) -> str:
    if not isinstance(value, str):
        kind = "null or missing" if value is None else f"of type {type(value).__name__}"
        raise UserError(f"{origin}: '{field}' must be a string, but is {kind}")
    if (bad := _first_surrogate(value)) is not None:
        raise UserError(f"{origin}: '{field}' holds half a character, the lone surrogate {value[bad]!a}")
    return value
