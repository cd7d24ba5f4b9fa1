"""The rows of CSV, TSV and Parquet files, each with its origin."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from statistics import mode
from typing import IO, Any

from ..errors import UserError
from .json_rows import LONGEST_ROW

LINES_SAMPLED = 200
_DELIMITERS = ("\t", ",", ";", "|")
_ONE_COLUMN = "\x1f"  # a spreadsheet with one column need not quote another country's delimiter
_COLUMN_NAME = re.compile(r"(?=.*[^\W\d])(?:\S{1,40} ){0,3}\S{0,40}[^\s.!,;。！]")


def csv_rows(name: str, blocks: Iterator[str], known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The rows below the header, which a column in `known` gives away if there is one."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = _lines(blocks)
    sample = list(islice(lines, LINES_SAMPLED))
    if not "".join(sample).strip():
        return
    delimiter, header, skipped = _layout(name, sample, known)
    if twice := [column for column in header if column and header.count(column) > 1]:
        raise UserError(f"{name} has two columns named {twice[0]!r}")
    is_spaced = f"{delimiter} " in sample[skipped - 1]  # as typed by hand: id, text
    table = csv.reader(
        chain(sample[skipped:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    line = skipped + 1
    try:
        for cells in table:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{name}, line {line}: {len(cells)} cells under {len(header)} columns; "
                    f"a cell that holds {delimiter!r} must be in quotes"
                )
            # Files that were joined keep their headers.
            if any(cell.strip() for cell in cells) and _names(cells) != header:
                yield f"{name}, line {line}", dict(zip(header, cells + [""] * len(header), strict=False))
            line = skipped + table.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: broken quotes ({error}); "
            'a cell that begins with " must end with one, and doubles any inside it'
        ) from None


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished = []
    for block in blocks:
        for line in io.StringIO(block):  # `splitlines` would also end a line at U+2028
            unfinished.append(line)
            if line.endswith("\n"):
                yield "".join(unfinished)
                unfinished.clear()
    yield "".join(unfinished)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip('\ufeff" \t').lower() for cell in cells]


def _layout(name: str, sample: list[str], known: Collection[str]) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names, and the lines up to the end of the header. Titles may precede it."""
    found = []
    for delimiter in (*_DELIMITERS, _ONE_COLUMN):
        table = csv.reader(sample, delimiter=delimiter)
        rows = [(_names(cells), table.line_num) for cells in table if any(map(str.strip, cells))]
        width = mode([len(names) for names, _ in rows] or [0])
        for names, line in rows[:20]:
            if (len(names) == 1) != (delimiter == _ONE_COLUMN):
                continue
            is_known = any(column in known for column in names)
            is_full = len(names) == width and (width == 1 or any(names[1:]))
            if is_known or (is_full and all(_COLUMN_NAME.fullmatch(column) for column in names if column)):
                found.append(((is_known, len(names)), (delimiter, names, line)))
            if is_known or is_full:
                break
    if not found:
        raise UserError(f"{name} has no header: its first row must name the columns, such as id,text")
    return max(found, key=lambda item: item[0])[1]


def parquet_rows(
    name: str, file: IO[bytes], choose: Callable[[list[str]], list[str]] = list
) -> Iterator[tuple[str, Any]]:
    """The rows, of the columns that `choose` picks from them all."""
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size, a whole row group is read at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(256, columns=choose(table.schema_arrow.names), use_threads=False)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{name}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{name} is not a readable Parquet file: {error}") from error


def without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
