"""Files that are whole or absent after a crash, and arrays that say when they are damaged."""

import fcntl
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import mlx.core as mx
import numpy as np

from ..errors import UserError


def partial_path(path: Path) -> Path:
    """Where `path` is built. The leading dot hides it from mlx-lm's search for model*.safetensors."""
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):
            # On macOS fsync stops at the drive's cache. Network volumes have nothing stronger.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` in one step, once it is whole and on the disk."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it does not hold a JSON object")
    return value


def write_arrays(path: Path, arrays: dict[str, mx.array], notes: dict[str, Any]) -> None:
    """Write a safetensors file whose metadata holds `notes`, as JSON, and a checksum of everything."""
    text = json.dumps(notes)
    metadata = {"format": "mlx", "notes": text, "crc32": _checksum(arrays, text)}
    with replacing(path) as file:
        mx.save_safetensors(file, arrays, metadata)


def read_arrays(path: Path) -> tuple[dict[str, mx.array], dict[str, Any]]:
    """The arrays and notes of a safetensors file. Files from other tools have no notes and no checksum."""
    if not path.is_file():
        raise UserError(f"{path.parent} is damaged: {path.name} is missing")
    try:
        arrays, metadata = cast(Any, mx.load(str(path), return_metadata=True))
        mx.eval(arrays)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error}") from None
    if "crc32" not in metadata:
        return arrays, {}
    if metadata["crc32"] != _checksum(arrays, metadata.get("notes", "")):
        raise UserError(f"{path} is damaged: its contents do not match its checksum")
    return arrays, json.loads(metadata["notes"])


def _checksum(arrays: dict[str, mx.array], notes: str) -> str:
    raw = [arrays[name].flatten().view(mx.uint8) for name in sorted(arrays)]
    mx.eval(raw)
    crc = zlib.crc32(notes.encode())
    for array in raw:
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return f"{crc:08x}"
