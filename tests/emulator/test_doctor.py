"""`doctor` where there is no GPU. test_fallback.py covers it with one."""

import dataclasses

import pytest

from mlx_triple.ops import launch, selfcheck
from mlx_triple.support import blas, timing


@pytest.fixture(autouse=True)
def _quick_cpu(monkeypatch):
    monkeypatch.setattr(launch, "platform", lambda: None)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)
    shipped = list(selfcheck.OPS.values())
    monkeypatch.setattr(selfcheck, "OPS", {})
    for op in shipped:
        dataclasses.replace(op, workload=lambda op=op: next(iter(op.probes(*op.typical))))


def test_json_names_the_machine_and_every_kernel(cli):
    report = cli("doctor", "--json").json
    assert (report["backend"], report["blas"]) == ("plain", blas.preload())
    assert report["device"]
    assert {"mlx-triple", "mlx", "mlx-lm", "python", "os"} <= report["versions"].keys()
    assert [kernel["name"] for kernel in report["kernels"]] == sorted(selfcheck.OPS) != []
    for kernel in report["kernels"]:
        assert (kernel["status"], kernel["error"], kernel["speedup"]) == ("no GPU", None, None)
        assert kernel["plain_ms"] > 0


def test_a_missing_openblas_comes_with_its_cure(cli, monkeypatch):
    monkeypatch.setattr(blas, "preload", lambda: "missing")
    result = cli("doctor")
    assert result.code == 0
    assert "triple_scan" in result.out
    assert "scipy-openblas32" in result.err
