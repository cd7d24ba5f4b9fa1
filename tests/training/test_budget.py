"""The length of a run that was given none, or was given minutes."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mlx_triple import UserError
from mlx_triple.data.corpus import Corpus
from mlx_triple.data.stream import TokenStream
from mlx_triple.models.config import SIZES
from mlx_triple.models.cost import parameters_of
from mlx_triple.training import budget, clock, job
from mlx_triple.training.events import Interrupted, Observer
from mlx_triple.training.job import train
from mlx_triple.training.recipe import make_recipe
from mlx_triple.training.settings import new_settings
from tests.training.support import TINY, assert_same_weights, flags, refusal, stop_at, untimed_rows

pytestmark = pytest.mark.usefixtures("no_plots")


def corpus_of(tokens):
    """Only its lengths are real."""
    train, val = (TokenStream(np.zeros(1), np.array([[0, size]])) for size in (tokens, tokens // 20))
    return Corpus(train, val, {}, None, 64)


def default_run(tokens, **given):
    settings, corpus = new_settings(given), corpus_of(tokens)
    return budget.with_steps(settings, corpus, budget.default_steps(settings, corpus, 768), given)


def saved(folder):
    return json.loads(Path(folder, "settings.json").read_text())


@pytest.mark.parametrize(
    "tokens, steps, decay",
    [(500, 20, 0.2), (20_000, 261, 6.39), (300_000, 2000, 0.43), (10**6, 2000, 0.2), (10**9, 4000, 0.2)],
)
def test_steps_and_decay_follow_the_corpus(tokens, steps, decay):
    recipe = default_run(tokens).recipe
    assert (recipe.iters, recipe.weight_decay) == (steps, decay)


def test_a_megabyte_gets_the_published_recipe_and_given_values_stand():
    assert default_run(10**6, size="small").recipe == make_recipe("triple", "small")
    for given in ({"weight_decay": 0.2}, {"optimizer": "adamw"}, {"init_from": "run"}):
        assert default_run(20_000, **given).recipe.weight_decay == 0.2


def test_a_corpus_is_not_left_unread_without_a_word(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlx_triple"), "propagate", True)
    caplog.set_level(logging.INFO, "mlx_triple")
    budget.describe_coverage(default_run(10**9), corpus_of(10**9))
    assert "reads only 0.3% of the training data" in caplog.text and "1,302,084 steps" in caplog.text


def test_a_small_text_is_read_ten_times_unless_a_length_is_given(cli):
    result = cli("train", "--out=run", *flags(), "--json")
    passes = result.json["tokens"] / int(result.err.partition("Data   ")[2].split()[0])
    assert passes == pytest.approx(10, abs=0.1) and "ends after 10 passes" in result.err
    assert saved("run")["recipe"]["weight_decay"] > 1
    assert sum("val_loss" in row for row in untimed_rows(Path("run"))) >= 10
    train("given", iters=1, **TINY)
    assert saved("given")["recipe"]["weight_decay"] == make_recipe("triple").weight_decay


class Machine:
    """Stands in for the clock and the trainer. A step costs `launch` seconds, or its arithmetic if more."""

    def __init__(self, speed, launch=0.0):
        self.speed, self.launch, self.time = speed, launch, 0.0

    def trainer(self, settings):
        work = parameters_of(settings.model) * settings.recipe.batch_size * settings.recipe.seq_len

        def run():
            for _ in range(settings.recipe.iters):
                self.time += max(work / self.speed, self.launch)
                yield

        return SimpleNamespace(run=run)

    def choose(self, minutes, tokens, sizes=SIZES, **given):
        self.clock = clock.Clock(minutes, lambda: self.time)
        options = [new_settings({"size": size, **given}) for size in sizes]
        return self.clock.choose(options, corpus_of(tokens), given, self.trainer)


CPU, GPU = (4e9, 0.0), (2e12, 0.004)


@pytest.mark.parametrize(
    "machine, minutes, tokens, size",
    [
        (CPU, 1, 10**6, "tiny"),
        (CPU, 10, 10**6, "small"),
        (CPU, 10, 20_000, "tiny"),
        (GPU, 5, 300_000, "small"),
        (GPU, 5, 10**9, "base"),
    ],
)
def test_the_size_follows_the_machine_the_time_and_the_data(machine, minutes, tokens, size, monkeypatch):
    monkeypatch.setattr(clock, "check_fit", lambda *_: None)
    settings = Machine(*machine).choose(minutes, tokens)
    assert settings.options.size == size
    assert settings.recipe.iters <= budget.most_steps(settings, corpus_of(tokens))


def test_a_fast_machine_gets_larger_batches_and_a_huge_validation_text_a_bound():
    settings = Machine(*GPU).choose(5, 10**10, ["tiny"])
    assert settings.recipe.batch_size == 8 * 12
    assert settings.options.final_val_batches * 0.004 * clock.SCORING_COST <= 30
    assert Machine(*GPU).choose(5, 10**10, ["tiny"], batch_size=5).recipe.batch_size == 5


@pytest.mark.parametrize("slowdown", [0.5, 1, 3])
def test_the_run_ends_on_time_when_the_machine_changes_pace(slowdown):
    machine = Machine(*CPU)
    settings = machine.choose(5, 10**6, ["small"])
    step, iters, seconds = 0, settings.recipe.iters, parameters_of(settings.model) * 768 / CPU[0]
    while step < iters:
        step += 1
        machine.time += 1.1 * seconds * (slowdown if machine.time > 100 else 1)
        iters = machine.clock.revised_steps(step, iters, 0)
    assert 0.88 * 300 < machine.time < 300
    assert (iters == settings.recipe.iters) == (slowdown == 1)


@pytest.fixture
def stepping_clock(monkeypatch):
    """Each look at the clock takes a second."""
    ticks = iter(range(10**6))
    monkeypatch.setattr(job, "Clock", lambda minutes: clock.Clock(minutes, lambda: next(ticks)))


def test_minutes_prints_its_choice_and_saves_it_as_resolved_settings(cli, stepping_clock):
    command = ["train", "--out=run", *flags(minutes=1), "--json"]
    result = cli(*command)
    assert "--minutes 1 chooses --batch-size 4 --iters" in result.err
    assert 30 < result.json["step"] == result.json["iters"] == saved("run")["recipe"]["iters"] < 60
    assert cli(*command, "--resume").json["resumed_from"] == result.json["step"]
    assert "--minutes is 1.0, not 2.0" in refusal(cli("train", "--out=run", "--resume", "--minutes=2"))
    assert "--iters and --minutes" in refusal(cli("train", "--minutes=1", "--iters=5"))
    with pytest.raises(UserError, match="--minutes does not apply"):
        train(minutes=1, objective="trie")


def test_a_stalled_run_completes_a_shorter_schedule_and_resumes_exactly(stepping_clock):
    Path("other.txt").write_text("0123456789+*/<=>@#$%&()[]^_{|}~")
    settings = TINY | {"minutes": 4, "val_data": "other.txt", "steps_per_eval": 5, "schedule": "linear"}
    ends = []

    class Listen(Observer):
        def rescheduled(self, iters):
            ends.append(iters)

    summary = train("whole", observer=Listen(), **settings)
    assert summary.best_step + 15 < summary.step == summary.iters == ends[-1] < 100
    assert untimed_rows(Path("whole"))[-1]["learning_rate"] < TINY["learning_rate"] / 10
    with pytest.raises(Interrupted):
        train("broken", observer=stop_at(summary.best_step + 16), **settings)
    assert train("broken", resume=True).step == summary.step
    assert_same_weights("broken", "whole")
