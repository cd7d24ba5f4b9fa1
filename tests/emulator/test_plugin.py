import os
import subprocess
import sys

from tests.emulator.plugin import REQUIRED

SKIPPING = """
import pytest

def test_kernel(kernels): ...
def test_other(): ...

pytestmark = pytest.mark.skip
"""


def test_ci_fails_when_a_kernel_test_is_skipped(tmp_path, pytestconfig):
    (tmp_path / "test_skipping.py").write_text(SKIPPING)

    def summary(required):
        settings = {REQUIRED: required, "PYTHONPATH": str(pytestconfig.rootpath)}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.emulator.plugin"]
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        return result.returncode, result.stdout.splitlines()[-1].partition(" in ")[0]

    assert summary("") == (0, "2 skipped")
    assert summary("1") == (1, "1 skipped, 1 error")
