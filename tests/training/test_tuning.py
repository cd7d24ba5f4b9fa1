"""`--init-from`, with no further flag."""

import json
from pathlib import Path

import pytest

from mlx_triple import runs
from mlx_triple.training.events import Interrupted, Totals
from mlx_triple.training.job import train
from mlx_triple.training.loop import StepResult
from mlx_triple.training.recipe import make_recipe
from tests.training.support import TEXT, TINY, assert_same_weights, stop_at, untimed_rows

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def chats():
    rows = [{"prompt": f"Who rows boat {n}?", "completion": f"Rower {n}."} for n in range(10, 50)]
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "chats.jsonl"


def test_chats_are_trained_whole_at_a_lower_rate_and_the_loss_falls(cli, finished, chats):
    result = cli("train", "--out=tuned", "--init-from", finished, "--data", chats, "--json")
    recipe = json.loads(Path("tuned/settings.json").read_text())["recipe"]
    assert (recipe["seq_len"], recipe["learning_rate"]) == (64, make_recipe("triple").learning_rate / 4)
    assert recipe["weight_decay"] == make_recipe("triple").weight_decay
    assert "12 chats of up to 64 tokens" in result.err and result.json["val_loss_with_context"] is None
    before = train("still", init_from=finished, data=chats, iters=1, learning_rate=1e-12).val_loss
    assert result.json["val_loss"] < before - 0.1

    with pytest.raises(Interrupted):
        train("broken", init_from=finished, data=chats, observer=stop_at(15))
    train("broken", resume=True)
    assert_same_weights("broken", "tuned")

    train("again", init_from="tuned", data=TEXT, iters=1, seq_len=8, batch_size=4)
    assert runs.load("again")[1].chat


def test_text_is_tuned_at_the_trained_length(finished):
    train("tuned", init_from=finished, data=TEXT, iters=1, batch_size=4)
    assert runs.read_config("tuned")["seq_len"] == TINY["seq_len"]


def test_steps_with_nothing_to_score_do_not_count_as_zero_loss(cli):
    rows = [{"prompt": f"{n} " * (1 if n % 8 == 0 else 40), "completion": "Yes."} for n in range(48)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"data": "rows.jsonl", "seq_len": 32, "batch_size": 1, "learning_rate": 1e-6}
    train("run", iters=8, steps_per_report=1, pack=False, mask_prompt=True, **TINY | settings)
    assert all(5 < row["train_loss"] < 6 for row in untimed_rows(Path("run")))


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_an_empty_step_of_either_format_leaves_the_mean_alone(weight):
    totals = Totals()
    totals.add(StepResult(1, 0.0, 8, 0.1, weight, 0.0), warm=False)
    assert totals.loss is None
    totals.add(StepResult(2, 5.0, 8, 0.1, 3.0, 1.0), warm=True)
    assert totals.loss == 5.0


def test_a_run_goes_on_when_nothing_can_be_held_out(cli):
    Path("same.txt").write_text("One sentence, said again and again. " * 100)
    train("run", iters=3, **TINY | {"data": "same.txt"})
    result = cli("train", "--out=run", "--resume", "--iters=4", "--sample-tokens=0")
    assert result.code == 0 and "Validation" not in result.err
    summary = train("run", resume=True)
    assert (summary.step, summary.val_loss, summary.best_step) == (4, None, None) and summary.train_loss > 0
