"""Run clang, and keep what it builds between test runs."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from mlx_triple.support.paths import cache_dir

from .generated import KernelError

HERE = Path(__file__).parent
CLANG = shutil.which("clang++")
# Read on import, before the tests point the package's cache at a folder that lasts one run.
CACHE = cache_dir() / "emulator"


@functools.cache
def _fingerprint():
    sources = sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])
    return repr([CLANG and Path(CLANG).resolve().stat().st_mtime, *(path.read_bytes() for path in sources)])


def cached(key, make):
    """The file that `make(path)` writes, made once for each `key`, even among parallel test processes."""
    path = CACHE / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = Path(folder) / "draft"
            make(draft)
            draft.replace(path)
    return path


@functools.cache
def build(text, *flags):
    """The file that clang makes from `text`, which is empty for a syntax check."""

    def make(path):
        path.touch()
        command = [CLANG, *flags, f"-I{HERE}", "-ferror-limit=5", "-o", os.fspath(path), "-"]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        if result.returncode:
            raise KernelError(result.stderr)

    return cached((_fingerprint(), text, flags), make)
