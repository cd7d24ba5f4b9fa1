"""Run folders that earlier versions wrote."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import runs
from tests.fixtures import make_checkpoint as fixture
from tests.training.support import ON_CPU, assert_close, flat, weights

FOLDERS = sorted((fixture.HERE / "checkpoints").iterdir())
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def test_the_current_format_has_a_fixture():
    assert runs.FORMAT_VERSION in {runs.read_config(folder)["format_version"] for folder in FOLDERS}


@each_folder
def test_it_opens_with_the_same_weights_and_logits(folder):
    assert np.array_equal(np.sort(weights(folder)), np.sort(flat(mx.load(str(folder / runs.WEIGHTS)))))
    expected = mx.load(str(folder / fixture.EXPECTED))["logits"]
    assert_close(np.array(fixture.logits(folder)), np.array(expected), 1e-4)


@each_folder
def test_it_resumes_as_it_did(folder, tmp_path, no_plots):
    expected = {name: np.array(value) for name, value in mx.load(str(folder / fixture.EXPECTED)).items()}
    movement = np.array(fixture.resumed_logits(folder, tmp_path)) - expected["logits"]
    assert_close(movement, expected["resumed_logits"] - expected["logits"], 1e-3 if ON_CPU else 1e-2)
