"""Folders of the cache, and arrays that stay on the disk."""

import atexit
import logging
import mmap
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np

from ..support.paths import cache_dir

logger = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 23


def cache_folder(name: str) -> Path:
    """A folder that exists and can be written: a temporary one, if the cache's own cannot."""
    folder = cache_dir() / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # tokens give away the text
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _stand_in(cache_dir()) / name
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _stand_in(unwritable: Path) -> Path:
    logger.info(
        "The cache %s cannot be written, so tokens are kept only until this command ends. "
        "MLX_TRIPLE_CACHE names another folder.",
        unwritable,
    )
    folder = tempfile.mkdtemp(prefix="mlx-triple-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def mapped(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    """A whole file as an array, which outlives the file's name and handle."""
    file.flush()
    if not file.seek(0, 2):
        return np.empty(0, dtype)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)


def advise(array: np.ndarray, advice: int = mmap.MADV_DONTNEED) -> None:
    """Tell the system how a `mapped` array is read: by default, that its pages may leave this process."""
    if isinstance(mapping := getattr(array.base, "obj", None), mmap.mmap):
        mapping.madvise(advice)


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array a part at a time. Of a `mapped` one, only that part stays in memory."""
    size = BLOCK_BYTES // array.itemsize
    for start in range(0, len(array), size):
        yield array[start : start + size]
        advise(array)


def checksum(array: np.ndarray) -> int:
    crc = 0
    for block in blocks(array):
        crc = zlib.crc32(block.data, crc)
    return crc
