"""One data file: what its name says about it, and its bytes as text."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from xopen import xopen

from ..errors import UserError

BLOCK_CHARACTERS = 1 << 18

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}
ROW_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
PLAIN_TEXT = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")

# Backspace and escape are missing, since terminal logs hold them.
_CONTROLS = re.compile("[\0-\x06\x0e-\x19\x1c-\x1f]")
_ZEROED = "\0" * 16
# These can be all ASCII at first, and still are not the text that they stand for.
_LOOKALIKES = {
    "%PDF-": "it is a PDF; save its text as a .txt file",
    "{\\rtf": "it is rich text; save it as plain text",
    "PK\3\4": "it is a zip archive; unpack it, or save a .docx, .epub or .xlsx as a .txt or .csv file",
    "version https://git-lfs.": "it only points to a file in Git LFS; fetch that with git lfs pull",
}
_BINARY = (
    "it holds binary data. Unpack an archive, and give text in place of token ids; "
    "for UTF-16, give --encoding utf-16, or utf-16-le if it has no BOM"
)

# Undecodable bytes become a lone surrogate, which no valid text holds, so that their line can be named.
_MARK_UNDECODABLE = "mlx_triple.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


class Source(NamedTuple):
    name: str  # for messages and fingerprints
    path: Path
    # json, csv or parquet: rows. text: rows if it turns out to hold JSON. code: text, whatever it holds.
    # lines: a Parquet file whose rows are the lines of one text.
    format: str
    encoding: str = "utf-8"
    text_field: str | None = None
    version: int = 2  # see `DataConfig.version`

    @property
    def reading(self) -> list[str | int | None]:
        """Everything but the file's content that decides which documents it gives."""
        return [self.format, self.encoding, self.text_field, self.version]


def extension(path: PurePath) -> str:
    """In lower case, and the one before a compression's: `.txt` for `A.TXT.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def format_of(path: PurePath) -> str:
    return ROW_FORMATS.get(extension(path), "text")


def text_blocks(source: Source, file: IO[bytes], size: int | None = None) -> Iterator[str]:
    """The text of `file`, a block at a time, with no BOM and with every line ending as LF."""
    line, first = 1, True
    for block in _decoded(source, file, size or BLOCK_CHARACTERS):
        if source.version > 1 and (reason := _why_not_text(block, first)):
            raise UserError(f"{source.name} is not {source.encoding} text: {reason}")
        if (bad := first_surrogate(block)) is not None:
            raise _undecodable(source, line + block.count("\n", 0, bad))
        yield block.removeprefix("\ufeff") if first else block
        line, first = line + block.count("\n"), False


def _decoded(source: Source, file: IO[bytes], size: int) -> Iterator[str]:
    suffix = source.path.suffix.lower()
    compression = COMPRESSIONS.get(suffix)
    try:
        binary = xopen(file, "rb", threads=0, format=suffix[1:4]) if compression else file
        with io.TextIOWrapper(binary, source.encoding, _MARK_UNDECODABLE) as text:
            while block := text.read(size):
                yield block
    except UnicodeError:
        raise _undecodable(source, 1) from None
    except Exception as error:  # each decompressor has errors of its own
        if not compression:
            raise
        raise UserError(f"{source.name} is not a whole {compression} file: {error}") from error


def _why_not_text(block: str, first: bool) -> str | None:
    """A stray control character is text. Many at the start, or a zeroed stretch anywhere, are not."""
    start = block[:1024] if first else ""
    is_binary = ("\0" in block and _ZEROED in block) or len(_CONTROLS.findall(start)) > 1 + len(start) // 50
    known = (reason for opening, reason in _LOOKALIKES.items() if start.startswith(opening))
    return next(known, _BINARY if is_binary else None)


def _undecodable(source: Source, line: int) -> UserError:
    return UserError(
        f"{source.name}, line {line}: not valid {source.encoding}; "
        "if this is text, name its encoding with --encoding, such as utf-16, utf-16-le or cp1252"
    )


def first_surrogate(text: str) -> int | None:
    if text.isascii():
        return None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
