"""A run's split and its record of what it trained on, as two files that hold no text."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import UserError
from ...support import storage
from ..cache import blocks, checksum, mapped
from .passages import ENTRY, NO_RECORD

SPLIT = "split.json"
RECORD = "trained.hashes"


class Split(NamedTuple):
    data: str  # `Store.identity` of the training files
    train: np.ndarray  # ranges of their tokens
    val: np.ndarray  # of theirs too, or of the validation files' if `val_files`
    val_files: bool
    repeated: float  # the share of the validation files that is trained on
    record: np.ndarray = NO_RECORD  # of all that the run and those it starts from train on

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Split":
        """From `read_split`, without the record."""
        train, val = (np.array(saved[name], np.int64).reshape(-1, 2) for name in ("train", "val"))
        return cls(saved["data"], train, val, saved["val_files"], saved["repeated"])


def write_split(folder: Path, split: Split | None) -> None:
    if split is None:
        return
    with storage.replacing(folder / RECORD) as file:
        file.writelines(block.data for block in blocks(split.record))
    saved = split._asdict() | {"train": split.train.tolist(), "val": split.val.tolist()}
    saved["record"] = checksum(split.record)
    with storage.replacing(folder / SPLIT) as file:
        file.write(json.dumps(saved | {"crc32": zlib.crc32(json.dumps(saved).encode())}).encode() + b"\n")


def read_split(folder: Path) -> dict[str, Any] | None:
    """The contents of a folder's split.json, or None if it has none, as in format 1."""
    if not (folder / SPLIT).exists():
        return None
    saved = storage.read_json(folder / SPLIT)
    if saved.pop("crc32", None) != zlib.crc32(json.dumps(saved).encode()):
        raise UserError(f"{folder / SPLIT} is damaged: its contents do not match its checksum")
    return saved


def read_split_and_record(folder: Path) -> Split | None:
    if (saved := read_split(folder)) is None:
        return None
    path = folder / RECORD
    if path.is_file() and not path.stat().st_size % ENTRY.itemsize:
        with path.open("rb") as file:
            record = mapped(file, ENTRY)
        if checksum(record) == saved["record"]:
            return Split.from_dict(saved)._replace(record=record)
    raise UserError(f"{path} is missing or damaged, so what the run was trained on is not known")
