"""The package's own kernels, as a first run on a GPU meets them."""

import io

import mlx.core as mx
import pytest

from mlx_triple.ops import selfcheck

OPS = pytest.mark.parametrize("op", selfcheck.OPS.values(), ids=selfcheck.OPS)


@OPS
@pytest.mark.parametrize(("dtype", "bound"), [(mx.float32, 1e-4), (mx.bfloat16, 1e-2)], ids=str)
def test_the_self_check_passes_with_room_to_spare(kernels, op, dtype, bound):
    verdict = selfcheck.compare(op, op.typical_in(dtype))
    assert verdict.problem is None
    assert verdict.error < bound


@OPS
def test_mlx_traces_the_real_launches(op):
    """The emulator runs eagerly, so this is what shows that the fused path can be part of a compiled step."""

    def graph(probe):
        def trace(*arrays):
            mx.export_to_dot(text, *selfcheck.outputs_and_gradients(probe._replace(arrays=arrays), op.fused))
            return arrays

        # While it exports a function, even a CPU build of MLX accepts Metal launches.
        text = io.StringIO()
        mx.export_function(lambda _: None, trace, *probe.arrays)
        return text.getvalue()

    for probe in op.probes(*op.typical):
        assert "CustomKernel" in graph(probe)
