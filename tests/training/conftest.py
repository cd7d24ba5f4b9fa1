import shutil

import pytest

from mlx_triple.training import recorder
from mlx_triple.training.job import train
from tests.training.support import TINY


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(recorder, "plot_runs", lambda *_: None)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run of six steps, which no test may change."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train(folder, iters=6, steps_per_report=2, steps_per_eval=3, **TINY)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A copy of `finished`."""
    return shutil.copytree(finished, tmp_path / "run")
