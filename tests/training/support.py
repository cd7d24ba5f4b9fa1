"""One tiny model and one batch shape for all these tests, because each new graph costs compiler calls."""

import json
import signal
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

import mlx_triple
from mlx_triple.training.batch import Batch, Step
from mlx_triple.training.events import Observer
from mlx_triple.training.folder import RunFolder
from mlx_triple.training.loop import Trainer
from mlx_triple.training.optimizers import UPDATE_RMS
from mlx_triple.training.recipe import Recipe

SHAPE = {"d_model": 16, "layers": 1, "heads": 2, "state_dim": 4}
TIME, VOCABULARY = 8, 259
ON_CPU = mx.default_device() == mx.cpu


class Rows:
    """Four random rows a step, each padded to another length, cut into `parts` micro-batches."""

    def __init__(self, parts=1):
        self.parts = parts

    def step(self, index):
        random = np.random.default_rng(index)
        tokens = random.integers(0, 20, (4, TIME + 1), dtype=np.int32)
        weights = (np.arange(TIME) < random.permutation([TIME, 5, 2, 1])[:, None]).astype(np.float32)
        pieces = (np.array_split(array, self.parts) for array in (tokens[:, :-1], tokens[:, 1:], weights))
        return Step((Batch(*piece) for piece in zip(*pieces, strict=True)), float(weights.sum()))


class Changed:
    """`Rows`, with `change(index, batch) -> Step` applied to each step."""

    def __init__(self, change):
        self.change = change

    def step(self, index):
        return self.change(index, next(Rows().step(index).batches))


def make_trainer(source=None, *, arch="transformer", dropout=0.0, recipe=None, **options):
    mx.random.seed(0)
    model = mlx_triple.build_model(arch, dropout=dropout, **SHAPE)
    return Trainer(
        model, Recipe(**{"iters": 3, "learning_rate": 1e-2, **(recipe or {})}), source or Rows(), **options
    )


def flat(tree):
    return np.concatenate(
        [np.array(value.astype(mx.float32)).ravel() for _, value in sorted(tree_flatten(tree))]
    )


def first_gradient(trainer):
    """The clipped gradient of the first step, read from Adam's first moment."""
    next(trainer.run())
    moments = tree_flatten(trainer.optimizer.state["moments"])
    return flat({name: value for name, value in moments if name.endswith(".m")}) / (1 - trainer.recipe.beta1)


def assert_close(got, expected, tolerance=1e-5):
    assert np.abs(expected).max() > 0
    assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


TEXT = Path(__file__).parent.parent / "fixtures" / "text.txt"
RATE = 1e-2
TINY = {"arch": "triple", **SHAPE, "batch_size": 4, "seq_len": TIME, "learning_rate": RATE, "data": TEXT}
TINY |= {"schedule": "constant", "warmup": 0}


def flags(**settings):
    """`TINY` and `settings` as a command line. None leaves a setting out."""
    pairs = ((name.replace("_", "-"), value) for name, value in {**TINY, **settings}.items())
    return [f"--{name}={value}" for name, value in pairs if value is not None]


def weights(folder):
    return flat(mlx_triple.load(folder)[0].parameters())


def latest_weights(folder):
    return flat(RunFolder(Path(folder)).read_checkpoint().weights)


def saved_step(folder):
    return max(int(path.stem.removeprefix("optimizer-")) for path in Path(folder).glob("optimizer-*"))


def assert_same_weights(folder, other):
    """Equal on a CPU. A GPU sums in any order, so it may differ by a twentieth of one update."""
    for read in (weights, latest_weights):
        difference = read(folder).astype(np.float64) - read(other)
        assert np.sqrt(np.mean(difference**2)) <= (0 if ON_CPU else UPDATE_RMS * RATE / 20)


def untimed_rows(folder):
    """metrics.jsonl, read strictly, without the values that depend on the clock."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def refusal(result):
    """The message of a command that failed cleanly."""
    assert (result.code, result.out) == (1, ""), result.err
    assert result.err.count("error: ") == 1
    return result.err


class AtStep(Observer):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def stepped(self, step, loss, tokens_per_second):
        if step == self.step:
            self.action()


def stop_at(step, number=signal.SIGTERM):
    return AtStep(step, lambda: signal.raise_signal(number))
