"""Files as documents, read a little at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import IO, Any, NamedTuple

from . import format1
from .chat import CHAT_FIELDS, Chat
from .json_rows import holds_rows, json_rows
from .rows import FIELDS, read_rows
from .source_file import Source, text_blocks
from .tables import csv_rows, parquet_rows, without_nulls

# A text comes as consecutive blocks, which must be used up before the next document is asked for.
Document = Iterable[str] | Chat
Progress = Callable[[int, int], None]  # bytes read, bytes in all

SEPARATOR = "<|endoftext|>"
_SEPARATOR_LINE = re.compile(rf"\n[ \t]{{0,16}}{re.escape(SEPARATOR)}[ \t]{{0,16}}(?=\n|\Z)")
_LONGEST_SEPARATOR_LINE = 64


class Row(NamedTuple):
    """A text that is one block."""

    text: str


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
                if source.format == "lines":
                    # The Hub's copy of WikiText stores its blank lines, " \n", as empty rows.
                    yield (row["text"] or " \n" for _, row in parquet_rows(source.name, self._file))
                elif source.version == 1:
                    yield from format1.documents(source, self._file)
                else:
                    yield from _documents(source, self._file)
            self._finished += source.path.stat().st_size


def _documents(source: Source, file: IO[bytes]) -> Iterator[Document]:
    field = source.text_field and source.text_field.strip().lower()
    blocks = text_blocks(source, file)
    if source.format == "parquet":
        rows = _parquet_rows(source.name, file, field)
    elif source.format == "csv":
        rows = csv_rows(source.name, blocks, [field] if field else FIELDS)
    else:
        start = list(islice(blocks, 2))
        blocks = chain(start, blocks)
        if source.format == "code" or (
            source.format == "text" and not holds_rows("".join(start), more=len(start) > 1)
        ):
            yield from _separated(blocks)
            return
        rows = json_rows(source.name, blocks)
    for row in read_rows(source.name, rows, field):
        if isinstance(row, Chat):
            yield row
        elif SEPARATOR in row:
            yield from (Row("".join(part)) for part in _separated([row]))
        else:
            yield Row(row)


def _parquet_rows(name: str, file: IO[bytes], field: str | None) -> Iterator[tuple[str, Any]]:
    def choose(columns: list[str]) -> list[str]:
        """The text alone where there can be no chat, since another column may be far larger."""
        names = {column.strip().lower(): column for column in columns}
        is_text = (field or "text") in names and (field or names.keys().isdisjoint(CHAT_FIELDS))
        return [names[field or "text"]] if is_text else columns

    for origin, row in parquet_rows(name, file, choose):
        yield origin, {column: without_nulls(value) for column, value in row.items()}


def _separated(blocks: Iterable[str]) -> Iterator[Iterable[str]]:
    """The texts between the lines that are only `SEPARATOR`, less the line breaks around those."""
    for _, parts in groupby(_numbered(blocks), key=lambda part: part[0]):
        yield (text for _, text in parts)


def _numbered(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    # With a line break put before the first, every document begins with one that is not its own.
    held, number, begun = "\n", 0, -1
    for block in chain(blocks, [None]):
        text, held = held + (block or ""), ""
        # A short last line waits for the next block, which may make a separator of it.
        if block is not None and (cut := text.rfind("\n", -_LONGEST_SEPARATOR_LINE)) >= 0:
            text, held = text[:cut], text[cut:]
        for index, part in enumerate(_SEPARATOR_LINE.split(text) if SEPARATOR in text else [text]):
            number += index > 0
            if part:
                yield number, part if number == begun else part[1:]
                begun = number
