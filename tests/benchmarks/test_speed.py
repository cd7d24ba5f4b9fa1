"""What the speed benchmark counts, skips, judges and writes. Nothing here depends on a timing."""

import dataclasses
import json

import mlx.core as mx
import pytest

from benchmarks import common
from benchmarks.speed import __main__ as speed
from benchmarks.speed import kernels as kernel_section
from benchmarks.speed import models, report, settings, targets, traffic
from benchmarks.speed.graph import Tracer
from mlx_triple import ops, profiling
from mlx_triple.ops import selfcheck
from mlx_triple.profiling import Measurement, Workload
from mlx_triple.support import timing


def count(build, *, compiled=False):
    tracer = Tracer()
    with tracer.as_on_a_gpu(kernels=True):
        return tracer.count(build, compiled=compiled)


def in_memory(*shape):
    array = mx.ones(shape)
    mx.eval(array)
    return array


def test_fusion_and_strided_copies_are_counted():
    x, w = in_memory(8, 4), in_memory(6, 4)

    def function(x, w):
        return (mx.tanh(x @ w.T) * x[:, :1]).T.flatten()

    cost = count(lambda: mx.compile(lambda *arrays: function(*arrays))(x, w), compiled=True)
    assert cost.launches == {"Matmul": 1, "elementwise": 1, "strided copy": 1}
    numbers = {"Matmul": 32 + 24 + 48, "elementwise": 48 + 8 + 48, "strided copy": 48 + 48}
    assert cost.bytes_moved == {name: 4 * n for name, n in numbers.items()}
    assert count(lambda: function(x, w)).launches["elementwise"] == 2


@pytest.mark.parametrize(("length", "forward"), [(100, 1), (1000, 2)])
def test_retrieval_takes_the_launches_that_the_docs_give(length, forward):
    queries, table, ids = in_memory(2, length, 8), in_memory(259, 8), mx.array([[0] * length] * 2)

    def loss(queries, table):
        return ops.topk_retrieve(queries, table, table, 4, key_ids=ids, value_ids=ids)[0].sum()

    assert count(lambda: loss(queries, table)).launches == {"topk_retrieve": forward, "Reduce": 1}
    cost = count(lambda: mx.grad(loss, (0, 1))(queries, table))
    assert cost.launches["topk_retrieve"] == forward + 5


@pytest.mark.parametrize("mode", profiling.MODES)
def test_the_kernels_save_launches_and_bytes(mode):
    config = models.matched_pair("tiny", layers=1)[1]
    fused, plain = (traffic.count(config, Workload(mode, 512, 2), kernels) for kernels in (True, False))
    assert fused.launches.total() < plain.launches.total()
    # Without their kernels, the search and a decoding step's history are on the host, and not counted.
    on_host = fused.bytes_moved["phrase_match"] + fused.bytes_moved["phrase_state"] * (mode == "decode")
    assert fused.bytes_moved.total() - on_host < plain.bytes_moved.total()
    assert fused.launches["triple_scan"] and not plain.launches["triple_scan"]
    if mode == "decode":
        assert fused.launches["triple_scan"] == fused.launches["phrase_match"] == 1


@pytest.mark.parametrize("size", settings.GPU.sizes)
def test_the_baseline_has_as_many_parameters(size):
    baseline, ours = map(models.parameters_of, models.matched_pair(size))
    assert baseline == pytest.approx(ours, rel=0.02)


def modelled_timings(entries, repeats):
    """A machine on which attention slows with length and `triple` is level with it at 1,024."""
    speeds = [1e5 * (1024 / work.seq_len if config.attends else 1) for config, work in entries]
    return [
        Measurement(c.arch, w.mode, w.seq_len, w.batch_size, w.dtype, 1, s, 0, s / speeds[0], 1, 1, "plain")
        for (c, w), s in zip(entries, speeds, strict=True)
    ]


def measured(section, chosen, folder):
    speed.measure([section], chosen, folder)
    return json.loads((folder / f"speed_{section}.json").read_bytes())


def test_every_case_of_the_grid_is_measured_or_listed_as_skipped(monkeypatch, tmp_path):
    monkeypatch.setattr(profiling, "compare", modelled_timings)
    monkeypatch.setattr(models, "on_gpu", lambda: False)
    chosen = dataclasses.replace(settings.CPU, case_seconds=2)
    result = measured("models", chosen, tmp_path)
    rows, skipped = result["rows"], result["skipped"]
    listed = [
        (r["group"], r["arch"], r["mode"], r["seq_len"]) for r in rows + skipped if r["group"] in chosen.sizes
    ]
    assert len(listed) == len(set(listed)) == 4 * 2 * 3 * len(chosen.lengths)

    longest = {"group": "tiny", "mode": "forward", "seq_len": 16384}
    assert targets.find(skipped, arch=models.BASELINE, **longest)
    assert targets.find(rows, arch="triple", **longest)["ratio"] is None

    results = {"models": {**result, "device": "cpu", "quick": False, "hardware": "", "seconds": 0}}
    verdicts = {target.name: target.verdict for target in targets.judge(results)}
    assert {name[:3] for name, verdict in verdicts.items() if verdict != "not measured"} == {"CPU"}
    page = (common.DOCS / speed.PAGE).read_text(encoding="utf-8")
    for table in report.tables(results):
        assert (f"<!-- {table.name} -->" in page) != (table.name in speed.REPORT_ONLY)

    results["models"]["device"] = "gpu"
    by_aim = {t.aim: t for t in targets.judge(results) if "`small` and `base`" in t.name}
    assert (by_aim[1].worst, by_aim[1].verdict) == (0.5, "missed")


@pytest.mark.parametrize("ending", ["deadline", "interrupt"])
def test_a_run_cut_short_reports_the_most_telling_cases(monkeypatch, tmp_path, ending):
    calls = []

    def compare(entries, repeats):
        if len(calls) == 3:
            assert len(json.loads((tmp_path / "speed_models.json").read_bytes())["rows"]) == 6
            assert ending == "interrupt"
            raise KeyboardInterrupt
        calls.append((entries[0][1].mode, entries[0][1].seq_len))
        return modelled_timings(entries, repeats)

    monkeypatch.setattr(profiling, "compare", compare)
    monkeypatch.setattr(report, "plot_models", lambda *_: None)
    monkeypatch.setattr(models, "available_memory", lambda: 1e15)
    monkeypatch.setattr(models, "on_gpu", lambda: True)
    monkeypatch.setattr(settings, "on_gpu", lambda: True)
    left = 0 if ending == "deadline" else 480
    monkeypatch.setattr(settings.Settings, "seconds_left", lambda _: 480 if len(calls) < 3 else left)
    speed.main(["--minutes", "8", "--only", "commands", "--only", "models", "--out", str(tmp_path)])
    assert calls == [("train", 512), ("train", 4096), ("train", 16384)]
    assert "| ≥ 4× | 16.00× | met where measured |" in (tmp_path / "report.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("figures", "at_most", "verdict"),
    [
        ([2, 3], False, "met"),
        ([1.9, 3], False, "missed"),
        ([3, None], False, "met where measured"),
        ([1, None], False, "missed"),
        ([None], False, "not measured"),
        ([1, 2], True, "met"),
        ([1, 3], True, "missed"),
    ],
)
def test_a_target_is_judged_by_its_worst_case(figures, at_most, verdict):
    assert targets.Target("", 2, figures, at_most).verdict == verdict


def test_where_kernels_run_they_are_timed_beside_the_plain_path(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)
    monkeypatch.setattr(selfcheck, "check", lambda *_: selfcheck.Verdict(0))
    ours = kernel_section.retrieval_case(2, 9, mx.float32, 11, (6, 5), 3)
    monkeypatch.setattr(
        kernel_section, "cases", lambda _: [ours, kernel_section.rival_case(2, 1, mx.float32, 2, 4)]
    )
    result = measured("kernels", settings.choose(quick=True), tmp_path)
    assert [row["backward"] for row in result["rows"]] == [False, True] * 2
    assert all(row[name]["median"] > 0 for row in result["rows"][:2] for name in ("kernel", "plain", "floor"))
    assert result["rows"][3]["kernel"]["median"] > 0
    table = next(report.tables({"kernels": result}))
    assert table.columns[2:5] == ["Kernel, ms", "Plain, ms", "Floor, ms"]


def test_a_run_writes_a_folder_of_its_own_and_nothing_else(tmp_path, monkeypatch):
    def committed():
        return {
            path: path.read_bytes() for path in [common.DOCS / speed.PAGE, *common.RESULTS.glob("speed*")]
        }

    before = committed()
    monkeypatch.chdir(tmp_path)
    speed.main(["--quick", "--only", "traffic"])
    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "speed_traffic.json").read_bytes())["rows"]
    assert "not measured" in (folder / "report.md").read_text(encoding="utf-8")
    assert committed() == before
    for refused in (["--out", str(folder)], ["--quick", "--publish"], ["--minutes", "0"]):
        with pytest.raises(SystemExit):
            speed.parse(refused)
