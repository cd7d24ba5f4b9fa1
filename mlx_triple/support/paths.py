"""Where the package keeps what it can make again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """The folder for token stores and kernel checks. It may not exist yet, and is safe to delete."""
    if chosen := os.environ.get("MLX_TRIPLE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-triple"
