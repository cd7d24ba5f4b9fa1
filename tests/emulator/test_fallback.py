"""A kernel that does not compile or disagrees gives a correct run on the plain path, and one line."""

import logging

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError, ops
from mlx_triple.ops import dispatch, launch, selfcheck

RIGHT = "const uint i = thread_position_in_grid.x; y[i] = (BACKWARD ? 2.0f * dy[i] : x[i]) * x[i];"
WRONG = {
    "no compile": (RIGHT.replace("x[i];", "missing;"), "failed to compile or launch"),
    "forward": (RIGHT.replace(": x[i]", ": 1.0f"), "disagrees"),
    "backward": (RIGHT.replace("2.0f", "1.9f"), "disagrees"),
    "NaN": (RIGHT + "if (i == 9) y[i] = NAN;", "disagrees"),
}
X = mx.arange(32.0)


@pytest.fixture
def square(kernels, monkeypatch, tmp_path):
    """Makes an op for x², from the text of its kernel, on a machine that has never checked one."""
    monkeypatch.setenv("MLX_TRIPLE_CACHE", str(tmp_path))
    monkeypatch.setattr(selfcheck, "OPS", {})

    def make(text=RIGHT):
        kernel = launch.Kernel("square", ["x", "dy"], ["y"])
        kernel.source = text

        def run(x, dy, backward):
            shape = {"output_shapes": [x.shape], "output_dtypes": [x.dtype]}
            geometry = {"grid": (x.size, 1, 1), "threadgroup": (32, 1, 1)}
            return kernel(inputs=[x, dy], template=[("BACKWARD", backward)], **shape, **geometry)[0]

        fused = mx.custom_function(lambda x: run(x, x, False))
        fused.vjp(lambda x, dy, _: run(x, dy, True))
        probe = selfcheck.Probe("32 values", lambda f, x: f(x), [selfcheck.normal([32], 0)])
        return selfcheck.FusedOp(
            "square",
            [kernel],
            lambda x: fused(x),
            mx.square,
            probes=lambda size: [probe],
            supports=lambda size: size <= 64,
            typical=(32,),
            workload=lambda: probe,
        )

    with dispatch.force("auto"):
        yield make


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlx_triple"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records]


@pytest.fixture
def comparisons(monkeypatch):
    made, compare = [], selfcheck.compare
    monkeypatch.setattr(selfcheck, "compare", lambda *args: made.append(args) or compare(*args))
    return made


def new_process_choice(op, size=32):
    with dispatch.force("auto"):
        return dispatch.choose(op, size)


def test_a_right_kernel_is_used_in_silence(square, kernels, notices):
    op = square()
    assert dispatch.choose(op, 32) is op.fused
    assert ops.backend() == kernels
    assert notices() == []


@pytest.mark.parametrize(("text", "reason"), WRONG.values(), ids=WRONG)
def test_a_wrong_kernel_gives_a_right_run_and_one_line_and_falls_back_alone(square, notices, text, reason):
    op, other = square(text), square()
    for size in (32, 32, 64):
        (y,), (dx,) = mx.vjp(dispatch.choose(op, size), [X], [mx.ones(32)])
        assert mx.array_equal(y, X * X)
        assert mx.array_equal(dx, 2 * X)
    assert dispatch.choose(other, 32) is other.fused
    (line,) = notices()
    assert f"The square kernel {reason}" in line
    assert "plain path" in line
    assert "\n" not in line
    assert ops.backend() == "plain"


@pytest.mark.parametrize(
    ("text", "usable"), [(RIGHT, True), *((t, False) for t, _ in list(WRONG.values())[:2])]
)
def test_first_use_while_tracing(square, text, usable):
    op, chosen = square(text), []

    def loss(x):
        chosen.append(dispatch.choose(op, 32))
        return x.sum()

    mx.enable_compile()
    assert mx.array_equal(mx.compile(mx.grad(mx.checkpoint(loss)))(X), mx.ones(32))
    assert chosen[0] is (op.fused if usable else op.plain)


def test_the_check_leaves_the_random_state_alone(square):
    mx.random.seed(3)
    expected = mx.random.uniform()
    mx.random.seed(3)
    dispatch.choose(square(), 32)
    assert mx.random.uniform() == expected


def test_a_verdict_is_remembered_until_something_changes(square, comparisons, monkeypatch):
    op = square()
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(mx, "__version__", "99"),
        lambda: monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "another chip"}),
        lambda: monkeypatch.setattr(selfcheck.platform, "release", lambda: "another OS"),
        lambda: setattr(op.kernels[0], "source", RIGHT + " // edited"),
        selfcheck.forget,
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert new_process_choice(op) is new_process_choice(op) is op.fused
        assert len(comparisons) == count
    new_process_choice(op, 64)
    assert comparisons[-1] == (op, (64,))


@pytest.mark.parametrize(("fault", "checks"), [("backward", 1), ("no compile", 2)])
def test_a_disagreement_is_remembered_and_a_failed_launch_is_retried(
    square, comparisons, notices, fault, checks
):
    op = square(WRONG[fault][0])
    assert new_process_choice(op) is new_process_choice(op) is op.plain
    assert len(comparisons) == checks
    assert len(notices()) == 2


def test_a_damaged_or_unwritable_cache_only_costs_a_check(square, tmp_path, monkeypatch):
    op = square(WRONG["forward"][0])
    new_process_choice(op)
    (record,) = tmp_path.rglob("*.json")
    for damage in (b"", b"{}", b"[1]", b"\xff"):
        record.write_bytes(damage)
        assert new_process_choice(op) is op.plain
    monkeypatch.setenv("MLX_TRIPLE_CACHE", str(record))
    assert new_process_choice(right := square()) is right.fused


def test_the_backend_is_plain_while_a_size_is_too_large(square, kernels):
    op = square()
    assert (dispatch.choose(op, 65), ops.backend()) == (op.plain, "plain")
    assert (dispatch.choose(op, 32), ops.backend()) == (op.fused, kernels)


def test_the_environment_can_force_the_plain_path(square, comparisons, monkeypatch):
    op = square()
    monkeypatch.setenv("MLX_TRIPLE_BACKEND", "plain")
    with dispatch.force(None):
        assert (dispatch.choose(op, 32), ops.backend(), comparisons) == (op.plain, "plain", [])
    monkeypatch.setenv("MLX_TRIPLE_BACKEND", "fast")
    with dispatch.force(None), pytest.raises(UserError, match="auto or plain"):
        ops.backend()


def test_a_public_op_survives_a_gpu_that_compiles_nothing(notices):
    def refuse(kernel, **_):
        raise RuntimeError("[metal::Device] Unable to build metal library\nprogram_source:7: error: no\n  ^")

    x = selfcheck.normal((1, 5, 2, 14), 0)
    gradient = mx.grad(lambda x: ops.triple_scan(x)[0].sum() + ops.slot_scan(x, slots=4)[0].sum())
    with launch.redirect(refuse), dispatch.force("auto"):
        found = gradient(x)
        assert ops.backend() == "plain"
    with dispatch.force("plain"):
        np.testing.assert_array_equal(found, gradient(x))
    assert ["program_source:7: error: no" in line for line in notices()] == [True, True]


def test_doctor_reports_error_and_speed(square, kernels, cli):
    op = square()
    report = cli("doctor", "--json").json
    (kernel,) = report["kernels"]
    assert (report["backend"], kernel["status"], report["advice"]) == (kernels, "ok", [])
    assert kernel["error"] < 1e-6
    assert kernel["speedup"] == pytest.approx(kernel["plain_ms"] / kernel["kernel_ms"])

    square(WRONG["backward"][0])
    result = cli("doctor")
    assert result.code == 1
    assert "failed" in result.out
    assert "The square kernel disagrees" in result.err
    assert new_process_choice(op) is op.fused
