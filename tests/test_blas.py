import subprocess
import sys

import pytest

# Libraries round a long sum differently, so equal bits tell which of them made a product.
PROGRAM = """
import ctypes
import mlx.core as mx
import numpy as np
import scipy_openblas32

a, b = np.random.default_rng(0).standard_normal((2, 96, 96), np.float32)
expected = np.zeros_like(a)
scipy_openblas32.dll.scipy_cblas_sgemm(
    101, 111, 112, 96, 96, 96, ctypes.c_float(1), a.ctypes, 96, b.ctypes, 96, ctypes.c_float(0),
    expected.ctypes, 96,
)

def report():
    x, w = mx.array(a), mx.array(b)
    print(np.array_equal(x @ w.T, expected), np.array_equal(mx.conv1d(x[None], w[:, None])[0], expected))

mx.set_default_device(mx.cpu)
report()
from mlx_triple.support import blas
report()
print(blas.preload())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac has its own BLAS")
def test_products_and_convolutions_go_to_openblas_even_if_mlx_was_used_first():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.splitlines() == ["False False", "True True", "openblas"]


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac has its own BLAS")
def test_and_if_the_package_came_first_beside_a_folder_named_mlx(tmp_path):
    (tmp_path / "mlx").mkdir()
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import mlx_triple{PROGRAM}"], text=True, cwd=tmp_path
    )
    assert printed.splitlines() == ["True True", "True True", "openblas"]
