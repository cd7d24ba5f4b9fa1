import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.ops import join


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize("count", [1, join.SOURCES, join.SOURCES + 1, 2 * join.SOURCES + 5])
def test_the_kernel_gives_every_element_in_order(kernels, count, dtype):
    random = np.random.default_rng(count)
    shapes = [random.integers(3, 14, random.integers(1, 4)).tolist() for _ in range(count)]
    shapes[-1] = [2, 3]
    arrays = [mx.array(random.standard_normal(shape, np.float32)).astype(dtype) for shape in shapes]
    joined = join.OP.fused(arrays)
    expected = [value for array in arrays for value in np.array(array.astype(mx.float32)).flat]
    assert (joined.dtype, joined.tolist()) == (mx.float32, expected)
    assert all(map(mx.array_equal, join.split(joined, shapes), arrays))
