"""What the scans ask of a GPU: launches, saved memory, bounded work, registers."""

import io
import itertools
import math
import re

import mlx.core as mx
import pytest

from mlx_triple import ops
from mlx_triple.ops import dispatch, launch, scan, scan_kernel, selfcheck
from tests.emulator import recorder

from .scan_cases import check, make_case


@pytest.fixture
def launches():
    """Records each launch as (kernel, arguments) and runs none."""
    seen = []

    def record(kernel, **arguments):
        seen.append((kernel, arguments))
        return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))

    with launch.redirect(record), dispatch.force("unchecked"):
        yield seen


def _train(size, slots, tokens, batch=1, heads=4, dtype=mx.float32):
    x = mx.zeros((batch, tokens, heads, 4 * size + 2 + (slots or 0)), dtype)
    op = (lambda x: ops.slot_scan(x, slots=slots)) if slots else ops.triple_scan
    mx.grad(lambda x: op(x)[0].sum())(x)


ALL_PASSES = "SUMMARISE CARRY REPLAY SUMMARISE_BACK CARRY_BACK REPLAY_BACK"


@pytest.mark.parametrize(
    ("slots", "tokens", "passes"),
    [
        (None, 1, "REPLAY REPLAY_BACK"),
        (None, 64, "REPLAY REPLAY_BACK"),
        (None, 65, ALL_PASSES),
        (None, 65536, ALL_PASSES),
        (8, 64, "REPLAY SUMMARISE_BACK REPLAY_BACK"),
        (8, 16384, ALL_PASSES),
    ],
)
def test_passes(launches, slots, tokens, passes):
    _train(16, slots, tokens)
    assert [kernel.part for kernel, _ in launches] == passes.split()


def test_nothing_is_computed_on_the_way_into_a_launch(launches):
    arrays = make_case(16, None, 1, batch=8, heads=4).arrays()
    arrays[1] = arrays[1].astype(mx.bfloat16)
    mx.eval(arrays)
    ops.triple_scan(arrays[0])
    ops.triple_scan(arrays[0], arrays[1], arrays[2:], mx.array([[True], [False]] * 4))
    for _, arguments in launches:
        graph = io.StringIO()
        mx.export_to_dot(graph, *arguments["inputs"])
        assert set(re.findall(r'label ="(\w+)", shape=rectangle', graph.getvalue())) <= {"StopGradient"}


@pytest.mark.parametrize("slots", [None, 8])
def test_no_shape_compiles_anew(launches, slots):
    for tokens, batch, heads in [(1, 1, 1), (100, 3, 2), (5000, 2, 7)]:
        _train(24, slots, tokens, batch, heads)
    assert len({(kernel, repr(arguments["template"])) for kernel, arguments in launches}) == 6


@pytest.mark.parametrize("slots", [None, 8])
def test_template_values_tell_types_apart(launches, slots):
    case = make_case(16, slots, 100, state=False)
    for types in itertools.product(scan.FLOATS, repeat=2):
        mx.grad(lambda *arrays: case.call(*arrays)[0].sum())(*map(mx.array.astype, case.arrays(), types))
    compiled = {recorder.Launch.of(kernel, **arguments) for kernel, arguments in launches}
    assert len({(call.kernel, call.template) for call in compiled}) == len(compiled)


@pytest.mark.parametrize("size", [8, 16, 24, 32, 64])
@pytest.mark.parametrize("slots", [None, 8])
def test_no_array_is_larger_than_the_input_and_every_lane_works(launches, size, slots):
    _train(size, slots, 512, batch=8)
    for kernel, arguments in launches:
        assert max(map(math.prod, arguments["output_shapes"])) <= 8 * 512 * 4 * (4 * size + 2 + (slots or 0))
        assert arguments["threadgroup"][0] in (64, 96)
        assert dict(arguments["template"])["LANES"] == size, kernel.part


def test_a_team_has_a_lane_for_each_tile(launches):
    for size in range(1, scan_kernel.MAX_STATE + 1):
        _train(size, None, 1)
    templates = [dict(arguments["template"]) for _, arguments in launches]
    assert all(template["TILES"] <= template["LANES"] for template in templates)


@pytest.mark.parametrize(("size", "tokens", "batch"), [(8, 200_000, 1), (64, 65536, 32)])
def test_a_launch_has_bounded_work(launches, size, tokens, batch):
    _train(size, None, tokens, batch)
    lengths = [arguments["inputs"][1].shape[1] for kernel, arguments in launches if kernel.part == "REPLAY"]
    assert sum(lengths) == tokens
    assert max(lengths) <= min(scan_kernel.MAX_TOKENS, scan_kernel.MAX_WORK / (batch * 4 * size**2))


def test_a_call_cut_into_several_launches_is_right(kernels, monkeypatch):
    monkeypatch.setattr(scan_kernel, "MAX_TOKENS", 40)
    case = make_case(5, None, 90, state=False)
    case.mask = case.x[:, :, 0, 0] > -1
    check(case)


@pytest.mark.parametrize(
    ("op", "sizes"), [(scan.TRIPLE_SCAN, (16,)), (scan.SLOT_SCAN, (16, 8))], ids=["triple", "slot"]
)
def test_the_self_check_passes_for_a_bfloat16_model(kernels, op, sizes):
    assert selfcheck.compare(op, (mx.bfloat16, mx.bfloat16, *sizes)).problem is None


def test_every_pass_compiles_for_cuda_without_spills(nvrtc):
    variants = [
        *((scan.TRIPLE_SCAN, (mx.bfloat16, mx.bfloat16, size)) for size in (16, 24, 32)),
        (scan.TRIPLE_SCAN, (mx.float32, mx.float32, 32)),
        (scan.SLOT_SCAN, (mx.bfloat16, mx.bfloat16, 32, 8)),
    ]
    calls = list(dict.fromkeys(call for op, variant in variants for call in recorder.launches(op, variant)))
    assert len({call.kernel for call in calls}) == 12
    for call, usage in zip(calls, nvrtc.compile_launches(calls), strict=True):
        assert usage.stack_bytes == usage.spill_bytes == 0, (call.kernel.name, call.template)
        if call.kernel.file == "triple_scan" and dict(call.template)["S"] in (16, 32):
            assert usage.shared_bytes <= 7 << 10, (call.kernel.name, call.template)


@pytest.mark.parametrize(("size", "slots"), [(65, None), (65, 8), (4, 17)])
def test_larger_states_take_the_plain_path(launches, size, slots):
    check(make_case(size, slots, 20, batch=1, heads=1))
    assert not launches
    assert ops.backend() == "plain"
