"""Give MLX's Linux CPU build a fast BLAS.

The wheel bundles the reference BLAS, which is 20 to 70 times slower than OpenBLAS. The dynamic linker
prefers a library that is already in the global scope, so loading OpenBLAS before MLX replaces it.
"""

import ctypes
import functools
import sys
from typing import Literal

BlasStatus = Literal["native", "openblas", "missing", "too-late"]


@functools.cache
def preload() -> BlasStatus:
    """Load the system's OpenBLAS, once, and say which BLAS MLX ends up with."""
    if sys.platform != "linux":
        return "native"
    mlx_came_first = "mlx.core" in sys.modules
    try:
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return "missing"
    return "too-late" if mlx_came_first else "openblas"
