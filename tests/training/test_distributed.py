"""Two processes of MLX's own launcher, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple.training.job import train
from tests.training.support import TINY, assert_close, flags, flat, untimed_rows

pytestmark = pytest.mark.skipif(mx.cuda.is_available(), reason="MLX's ring backend does not run on CUDA")


def free_port_pair():
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            return port


def launch(*args):
    launcher = [
        Path(sys.executable).with_name("mlx.launch"),
        "--backend",
        "ring",
        "--hosts",
        "127.0.0.1",
        "-n",
        "2",
    ]
    command = [*launcher, "-p", str(free_port_pair()), "--", sys.executable, "-m", "mlx_triple.cli", "train"]
    # The launcher polls its standard input, and queues empty reads from one that has ended.
    reading, writing = os.pipe()
    try:
        done = subprocess.run(
            [*command, *args, "--json"], stdin=reading, capture_output=True, text=True, timeout=300
        )
    finally:
        os.close(reading)
        os.close(writing)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def first_moments(folder):
    (path,) = folder.glob("optimizer-*")
    return flat({name: value for name, value in mx.load(str(path)).items() if name.endswith(".m")})


def test_one_batch_two_micro_batches_and_two_processes_give_the_same_updates(tmp_path, no_plots):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"text": "abcdefg"[: 1 + row * 5 % 7]}) + "\n" for row in range(60)))
    settings = {"data": rows, "optimizer": "adamw", "iters": 2, "learning_rate": 1e-4, "steps_per_report": 1}
    whole, halves, shared = (tmp_path / name for name in ("whole", "halves", "shared"))
    train(whole, **TINY | settings, pack=False)
    train(halves, **TINY | settings | {"batch_size": 2}, grad_accumulation_steps=2, pack=False)
    assert launch(*flags(out=shared, **settings), "--no-pack")["tokens"] == 2 * 4 * 8
    for other in (halves, shared):
        assert_close(first_moments(other), first_moments(whole), 1e-4)

    # The second process never reads the folder: the first hands it the checkpoint.
    train(whole, resume=True, iters=4)
    assert launch(f"--out={shared}", "--resume", "--iters=4")["resumed_from"] == 2
    assert_close(first_moments(shared), first_moments(whole), 1e-4)
    for got, expected in zip(untimed_rows(shared), untimed_rows(whole), strict=True):
        assert got == pytest.approx(expected, rel=1e-4)


def test_two_processes_give_the_lookup_the_histories_that_one_does(tmp_path, no_plots):
    settings = {"optimizer": "adamw", "iters": 2, "learning_rate": 1e-4}
    whole, shared, short = (tmp_path / name for name in ("whole", "shared", "short"))
    train(whole, **TINY | settings)
    train(short, history=1, **TINY | settings)
    launch(*flags(out=shared, **settings))
    assert_close(first_moments(shared), first_moments(whole), 1e-4)
    assert np.abs(first_moments(short) - first_moments(whole)).max() > 1e-3
