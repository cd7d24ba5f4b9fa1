"""Give MLX's Linux CPU build a fast BLAS.

Its wheel bundles the reference BLAS, which is 20 to 70 times slower than OpenBLAS. The OpenBLAS on PyPI
prefixes its symbols, so the dynamic linker cannot put it in that place. We do so ourselves, in the table
through which MLX calls other libraries. That needs no compiler, and works in any order of imports.
"""

import ctypes
import functools
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any, Literal

# All that MLX asks of a BLAS: its products and convolutions end in these.
ROUTINES = ("cblas_sgemm", "cblas_dgemm", "cblas_cgemm")


@functools.cache
def preload() -> Literal["native", "openblas", "missing"]:
    """Point MLX at OpenBLAS, once, and say which BLAS it ends up with."""
    if sys.platform != "linux":
        return "native"
    try:
        core: Any = importlib.util.find_spec("mlx.core")  # found and not imported, so that --help is quick
        mlx = ctypes.CDLL(f"{Path(core.origin).parent}/lib/libmlx.so")
        fast = importlib.import_module("scipy_openblas32").dll
        swaps = {_address(mlx[name]): _address(fast[f"scipy_{name}"]) for name in ROUTINES}
        mappings = Path("/proc/self/maps").read_bytes()
    except (AttributeError, ImportError, OSError):
        return "missing"
    status: Literal["openblas", "missing"] = "missing"
    for span in re.findall(rb"^(\w+)-(\w+) rw.*/libmlx\.so$", mappings, re.MULTILINE):
        start, end = (int(bound, 16) for bound in span)
        words = (ctypes.c_uint64 * ((end - start) // 8)).from_address(start)
        for index, word in enumerate(words[:]):
            if word in swaps:
                words[index], status = swaps[word], "openblas"
    return status


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
