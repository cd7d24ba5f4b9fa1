"""The emulator and the dialect check accept and correctly run kernels that we did not write: mlx-lm's."""

import importlib.util
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.ops.selfcheck import normal


@pytest.fixture
def load(emulator):
    """A private copy of an installed mlx-lm module, which believes that it was imported on a Mac."""

    def load_module(name):
        spec = importlib.util.find_spec(f"mlx_lm.models.{name}")
        importlib.import_module(spec.name)
        module = importlib.util.module_from_spec(spec)
        with (
            mock.patch.object(mx.metal, "is_available", lambda: True),
            mock.patch.object(mx.fast, "metal_kernel", emulator.metal_kernel),
        ):
            spec.loader.exec_module(module)
        return module

    mx.disable_compile()
    yield load_module
    mx.enable_compile()


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        a, b = np.array(a.astype(mx.float32)), np.array(b.astype(mx.float32))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    ("width", "vector_gate", "masked", "dtype"),
    [(64, False, False, mx.float32), (32, True, True, mx.bfloat16), (128, False, False, mx.float32)],
    ids=["simd_sum", "masked-bfloat16", "packed-shuffles"],
)
def test_gated_delta(load, width, vector_gate, masked, dtype):
    module = load("gated_delta")
    q, k = (normal((2, 3, 1, width), seed, dtype) / width**0.5 for seed in (0, 1))
    v = normal((2, 3, 2, 16), 2, dtype)
    gate = mx.sigmoid(normal((2, 3, 2, width) if vector_gate else (2, 3, 2), 3))
    beta, state = mx.sigmoid(normal((2, 3, 2), 4)), normal((2, 2, 16, width), 5)
    mask = mx.array([[True, True, True], [True, False, True]]) if masked else None

    y, final = module.gated_delta_ops(q, k, v, gate, beta, state, mask)
    expected = (y * mask[..., None, None] if masked else y, final)
    found = module.gated_delta_kernel(q, k, v, gate, beta, state, mask)
    assert_close(found, expected, 1e-5 if dtype == mx.float32 else 1e-2)


def test_ssm(load):
    module = load("ssm")
    shapes = [(2, 1, 4, 8), (4,), (2, 1, 2, 32), (2, 1, 2, 32), (4,), (2, 1, 4), (4,), (2, 4, 8, 32)]
    arguments = [*(normal(shape, seed) for seed, shape in enumerate(shapes)), (0.001, 100.0)]
    assert_close(module.ssm_update_kernel(*arguments), module.ssm_attn(*arguments))


def test_rwkv7(load):
    module = load("rwkv7")
    steps = [normal((2, 3, 2, 32), seed) / 4 for seed in range(6)]
    state = initial = normal((2, 2, 32, 32), 6)
    outputs = []
    for t in range(3):
        y, state = module._wkv7_step_ops(*(x[:, t] for x in steps), state)
        outputs.append(y.squeeze(-1))
    assert_close(module.wkv7_kernel(*steps, initial), (mx.stack(outputs, axis=1), state))
