"""Real processes, really killed."""

import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError
from mlx_triple.support import storage
from mlx_triple.training import recorder
from mlx_triple.training.events import Observer
from mlx_triple.training.job import train
from tests.training.support import TINY, AtStep, assert_same_weights, latest_weights, untimed_rows, weights

KILLS = 50
SETTINGS = {
    **TINY,
    "dropout": 0.1,
    "iters": 24,
    "schedule": "cosine",
    "grad_accumulation_steps": 2,
    "steps_per_report": 3,
    "steps_per_eval": 4,
    "val_batches": 1,
}


@pytest.fixture(scope="module")
def in_child():
    """Call a function in a new process and return its exit code. macOS cannot fork once Metal is loaded."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    if sys.platform == "linux":
        context.set_forkserver_preload(["mlx_triple.training.job", "pytest"])

    def call(function, *args):
        process = context.Process(target=function, args=args)
        process.start()
        process.join()
        return process.exitcode

    return call


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class DieAfter(Observer):
    """Dies some time after the first step, whatever the run is doing then."""

    def __init__(self, seconds):
        self.timer = threading.Timer(seconds, die)
        self.timer.daemon = True

    def stepped(self, *_):
        if self.timer.ident is None:
            self.timer.start()


def train_on_cpu(folder, save_every=0, seconds=None, syncs=None):
    """Die after `seconds`, or at disk flush number `syncs`: those come just before and after each rename."""
    mx.set_default_device(mx.cpu)
    recorder.plot_runs = lambda *_: None
    calls, sync = itertools.count(), storage.sync
    storage.sync = lambda path: die() if next(calls) == syncs else sync(path)
    resume = (folder / "settings.json").exists()
    observer = None if seconds is None else DieAfter(seconds)
    train(folder, resume=resume, observer=observer, save_every=save_every, **SETTINGS)


def test_runs_killed_at_random_moments_end_as_an_unbroken_one(in_child, tmp_path):
    unbroken = tmp_path / "unbroken"
    assert in_child(train_on_cpu, unbroken) == 0
    draw = random.Random(0)
    kills = inside_saves = 0
    for number in itertools.count():
        folder = tmp_path / str(number)
        while True:
            moment = draw.choice([(draw.uniform(0, 0.08), None), (None, draw.randrange(24))])
            code = in_child(train_on_cpu, folder, draw.choice([1, 2, 5]), *(moment if kills < KILLS else ()))
            if code == 0:
                break
            assert code == -signal.SIGKILL
            kills += 1
            inside_saves += any(folder.glob(".*.partial")) or len(list(folder.glob("optimizer-*"))) > 1
            for model in (folder, folder / "best"):
                assert not (model / "model.safetensors").exists() or np.isfinite(weights(model)).all()
        for name in (".", "best"):
            assert weights(folder / name).tobytes() == weights(unbroken / name).tobytes()
        assert latest_weights(folder).tobytes() == latest_weights(unbroken).tobytes()
        assert untimed_rows(folder) == untimed_rows(unbroken)
        assert {path.name for path in folder.iterdir()} == {path.name for path in unbroken.iterdir()}
        if kills == KILLS:
            break
    assert inside_saves >= 10


def train_until_the_disk_fills(folder):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with pytest.raises(UserError, match=r"could not save step 4 .*too large.* checkpoint of step 2"):
        train(folder, iters=6, save_every=2, observer=AtStep(3, fill), **TINY)


def test_a_write_that_the_system_cuts_short_leaves_the_earlier_checkpoint(
    in_child, finished, tmp_path, no_plots
):
    folder = tmp_path / "run"
    assert in_child(train_until_the_disk_fills, folder) == 0
    assert not list(folder.glob(".*.partial"))
    assert train(folder, resume=True).resumed_from == 2
    assert_same_weights(folder, finished)
