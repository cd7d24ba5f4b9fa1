"""The CUDA form of every pass builds for sm_90."""

import mlx.core as mx
import pytest

from mlx_triple.ops import launch, selfcheck
from tests.emulator import recorder
from tests.emulator.generated import KernelError


def test_every_pass_builds_without_spills(nvrtc):
    calls = [
        call
        for op in selfcheck.OPS.values()
        for dtype in (mx.float32, mx.bfloat16)
        for call in recorder.launches(op, op.typical_in(dtype))
    ]
    assert {call.kernel for call in calls} == {k for op in selfcheck.OPS.values() for k in op.kernels}
    for call, usage in zip(calls, nvrtc.compile_launches(calls), strict=True):
        # A stack frame means that a thread's state has left its registers.
        assert usage.registers > 0
        assert (usage.spill_bytes, usage.stack_bytes) == (0, 0), call.kernel.name
        assert usage.shared_bytes <= 32 << 10, call.kernel.name


@pytest.mark.parametrize(
    ("body", "message"), [("y[0] = simd_rotate(x[0]);", "simd_rotate"), ("y[0] = x[0] * 0.1;", "double")]
)
def test_a_fault_is_reported(nvrtc, body, message):
    kernel = launch.Kernel("planted", ["x"], ["y"])
    kernel.source = body
    with pytest.raises(KernelError, match=message):
        nvrtc.compile_launches([recorder.Launch(kernel, (), (mx.float32,), (mx.float32,))])


@pytest.mark.parametrize(
    ("metal", "cuda"),
    [
        ("threadgroup float tile[A * B], rest[2];", "__shared__ float tile[A * B], rest[2];"),
        ("threadgroup float* row = tile + 1;", "float* row = tile + 1;"),
        ("void f(thread Gains& g, const device T *x)", "void f(Gains& g, const T *x)"),
        ("constant constexpr int N = 2 * 4;", "constexpr int N = 2 * 4;"),
        ("threadgroup_barrier(mem_flags::mem_device);", "threadgroup_barrier(mem_flags::mem_device);"),
        ("// one thread a row\nfloat* x; /* the device */", " \nfloat* x;  "),
    ],
)
def test_address_spaces_are_translated(metal, cuda):
    assert launch.to_cuda(metal) == cuda


def test_each_signature_has_its_own_cuda_kernel(monkeypatch):
    built = []
    monkeypatch.setattr(launch, "_gpu", lambda: "cuda")
    monkeypatch.setattr(mx.fast, "cuda_kernel", lambda **definition: built.append(definition) or dict)
    kernel = launch.Kernel("triple_scan", ["x"], ["y"])
    for dtype in (mx.float32, mx.bfloat16, mx.float32):
        kernel(inputs=[mx.zeros(1, dtype)], output_dtypes=[mx.float32])
    assert len(built) == len({definition["name"] for definition in built}) == 2
    assert "__shared__" in built[0]["source"]
    assert built[0]["header"].startswith(launch.read_text("prelude.cuh"))
