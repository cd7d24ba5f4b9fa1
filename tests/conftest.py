import json
import os
from pathlib import Path
from typing import NamedTuple

# Both must precede the import of the package. TF32 would fail the parity tests on CUDA.
os.environ["MLX_ENABLE_TF32"] = "0"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

import mlx_triple  # noqa: F401


def _folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to run this test")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real corpora."""
    return _folder("MLX_TRIPLE_DATA")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["MLX_TRIPLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command in this process: `cli("info", "--json").json`."""
    from mlx_triple.cli.main import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run
