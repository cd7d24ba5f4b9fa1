"""The checks accept a correct kernel, and catch each fault that is planted in it."""

import mlx.core as mx
import numpy as np
import pytest

from tests.emulator.generated import KernelError

HEADER = "METAL_FUNC float total(float x) { return simd_sum(x); }\n"
# Reverses each group's 64 values, scales them, and adds the sum of the simdgroup's inputs.
BODY = """
threadgroup float tile[64];
const uint i = thread_position_in_grid.x, lane = thread_position_in_threadgroup.x;
auto factor = scale;
float own[2] = {x[i], 0.0f};
tile[lane] = own[0];
threadgroup_barrier(mem_flags::mem_threadgroup);
float value = tile[63 - lane] * factor[0];
value += total(own[0]);
y[i] = static_cast<T>(value);
"""
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
X = np.random.default_rng(0).normal(size=128).astype(np.float32)


def run(emulator, body=BODY, header=HEADER, *, extra_inputs=0, **changes):
    names = ["x", "scale", *(f"spare{i}" for i in range(extra_inputs))]
    kernel = emulator.metal_kernel(
        name="planted", input_names=names, output_names=["y"], source=body, header=header
    )
    arguments = {"grid": (128, 1, 1), "threadgroup": (64, 1, 1), "output_shapes": [(128,)], **changes}
    inputs = [mx.array(X), *[mx.array([2.0])] * (1 + extra_inputs)]
    (y,) = kernel(inputs=inputs, template=[("T", mx.bfloat16)], output_dtypes=[mx.bfloat16], **arguments)
    return np.array(y.astype(mx.float32))


def test_the_kernel_without_a_fault_is_right(emulator):
    expected = 2 * X.reshape(2, 64)[:, ::-1].ravel() + X.reshape(4, 32).sum(axis=1).repeat(32)
    np.testing.assert_allclose(run(emulator), expected, rtol=2**-8)


FAULTS = {
    "missing barrier": (BARRIER, "", "data race on tile"),
    "barrier for the wrong memory": ("mem_threadgroup", "mem_device", "data race on tile"),
    "simdgroup barrier across simdgroups": ("threadgroup_barrier", "simdgroup_barrier", "data race on tile"),
    "missing barrier before reuse": ("y[i] =", "tile[lane] = value; y[i] =", "data race on tile"),
    "write after another's read": (
        "value +=",
        "if (lane == 63) tile[62] = 0; value +=",
        "one thread reads and",
    ),
    "two groups write one element": ("y[i]", "y[lane]", r"data race on y\[0\]"),
    "read past an input": ("x[i]", "x[i + 1]", r"out-of-bounds read of x\[128\]"),
    "read far past an input": ("x[i]", "x[i - 1]", r"out-of-bounds read of x\[4294967295\]"),
    "write past an output": ("y[i]", "y[i + 1]", r"out-of-bounds write of y\[128\]"),
    "read past threadgroup memory": ("tile[63 - lane]", "(&tile[0])[64 - lane]", r"read of tile\[64\]"),
    "read past a thread's array": ("total(own[0])", "total((&own[0])[lane % 3])", "AddressSanitizer"),
    "signed overflow": ("x[i]", "x[int(i) * 0x40000000 * 0 + i]", "signed integer overflow"),
    "output left unwritten": ("y[i] =", "if (i != 70) y[i] =", r"y\[70\] is never written"),
    "divergent collective": ("value +=", "if (lane % 2) value +=", "divergent control flow"),
    "collective in both branches": (
        "total(own[0])",
        "lane % 2 ? total(1.0f) : total(2.0f)",
        "different calls",
    ),
    "return before a barrier": (BARRIER, f"if (lane >= 32) return; {BARRIER}", "have returned"),
    "shuffle from no lane": ("total(own[0])", "simd_shuffle(value, ushort(lane))", "names lane 32"),
    "too much threadgroup memory": ("tile[64]", "tile[8193]", "32 KiB"),
    "device pointer to a small input": ("auto factor", "const device float* factor", "__constant float"),
    "pointer with no address space": ("auto factor = scale", "const float* factor = x", "needs an address"),
    "implicit store to bfloat": ("static_cast<T>(value)", "value", "incompatible type"),
    "double": ("float value", "double value", "no double"),
    "bare tanh": ("x[i]", "tanh(x[i])", "use precise::tanh"),
    "min of mixed types": ("x[i]", "x[min(i, 127)]", "ambiguous"),
    "lambda": ("total(own[0])", "[&]() { return 1.0f; }()", "no lambdas"),
    "if constexpr": ("value +=", "if constexpr (true) value +=", "incompatible with C.. standards before"),
    "structured binding": ("tile[lane] =", "auto [p, q] = own; tile[lane] =", "before C..17"),
    "reserved word": ("factor", "kernel", "reserves this word"),
}


@pytest.mark.parametrize(("right", "wrong", "message"), FAULTS.values(), ids=FAULTS)
def test_fault_in_the_body(emulator, right, wrong, message):
    with pytest.raises(KernelError, match=message):
        run(emulator, BODY.replace(right, wrong))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": HEADER + "METAL_FUNC int ceildiv(int a) { return a; }\n"}, "already defines ceildiv"),
        ({"header": HEADER + "constexpr int ROWS = 4;\n"}, "constant address space"),
        ({"header": HEADER + "METAL_FUNC void clear(float& x) { x = 0; }\n"}, "needs an address space"),
        ({"header": HEADER + "struct A { int f() const { return 1; } };\n"}, "member function needs"),
        ({"header": HEADER + "struct A { int n; A(int m) : n(m) {} };\n"}, "member function needs"),
        ({"extra_inputs": 29}, "32 buffers"),
        ({"grid": (100, 1, 1)}, "no multiple"),
        ({"grid": (512, 1, 1), "threadgroup": (512, 1, 1)}, "more than 256"),
        ({"grid": (64, 65536, 1)}, "65535"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_in_the_header_or_launch(emulator, changes, message):
    with pytest.raises(KernelError, match=message):
        run(emulator, **changes)


COUNTER = "struct Counter { float n; METAL_FUNC float read() const %s { { return n; } } };\n"
SIZED = "template <typename U> struct Sized { typedef U Item; };\n"


@pytest.mark.parametrize(
    ("header", "right", "wrong", "message"),
    [
        (
            COUNTER % "thread",
            "Counter c = {1}; c.read();",
            "threadgroup Counter c[1]; c[0].read();",
            "__local",
        ),
        (SIZED, "typename Sized<T>::Item z;", "Sized<T>::Item z;", "typename"),
    ],
    ids=["member function of another address space", "dependent type"],
)
def test_fault_that_only_a_whole_program_shows(emulator, header, right, wrong, message):
    np.testing.assert_array_equal(run(emulator, right + BODY, HEADER + header), run(emulator))
    with pytest.raises(KernelError, match=message):
        run(emulator, wrong + BODY, HEADER + header)


def test_memory_that_was_never_written_is_poison(emulator):
    sources = "i < 32 ? tile[lane] : i < 64 ? own[1] : float(y[i])"
    body = BODY.replace(" = {x[i], 0.0f}", "").replace("tile[lane] = own[0];", "")
    assert np.isnan(run(emulator, body.replace("(value);", f"({sources});"))).all()


def test_collectives_follow_the_metal_specification(emulator):
    x, lane = np.round(X * 8).reshape(4, 32), np.arange(32)
    expected = {
        "simd_max(v)": x.max(axis=1, keepdims=True),
        "simd_min(int(v))": x.min(axis=1, keepdims=True),
        "simd_prefix_inclusive_sum(v)": x.cumsum(axis=1),
        "simd_prefix_exclusive_sum(int(v))": x.cumsum(axis=1) - x,
        "simd_shuffle(v, ushort(31 - i % 32))": x[:, ::-1],
        "simd_shuffle_xor(v, 5)": x[:, lane ^ 5],
        "simd_shuffle_up(v, 3)": x[:, np.where(lane < 3, lane, lane - 3)],
        "simd_shuffle_down(v, 3)": x[:, np.where(lane > 28, lane, lane + 3)],
        "simd_broadcast(v, 7)": x[:, 7:8],
        "simd_any(v > 15)": (x > 15).any(axis=1, keepdims=True),
        "simd_all(v > -15)": (x > -15).all(axis=1, keepdims=True),
    }
    body = "const uint i = thread_position_in_grid.x; const float v = floor(x[i] * 8 + 0.5f);\n" + "".join(
        f"y[{row} * 128 + i] = T(float({call}));\n" for row, call in enumerate(expected)
    )
    found = run(emulator, body, output_shapes=[(len(expected), 4, 32)])
    for rows, (call, values) in zip(found, expected.items(), strict=True):
        np.testing.assert_array_equal(rows, np.broadcast_to(values, rows.shape), call)
