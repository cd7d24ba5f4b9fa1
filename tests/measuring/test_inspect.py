import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import build_model, runs
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.measuring.inspect import LAGS, inspect, memory_of_heads

QUOTE = "Zebras [bold]quickly[/] vexed the jumpy gnome\x1b"
FILLER = "the cat sat on the mat, and the dog sat on the log. "


def saved(folder, arch, **overrides):
    mx.random.seed(0)
    runs.save_model(
        folder, build_model(arch, d_model=16, layers=2, heads=2, **overrides), load_tokenizer("byte")
    )
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("inspect") / "run", "triple", history=2000)


@pytest.mark.parametrize("arch", ["triple", "transformer-modern"])
def test_the_losses_are_those_of_eval(cli, tmp_path, arch):
    run, file = saved(tmp_path / "run", arch), tmp_path / "text.txt"
    file.write_text(f"é{QUOTE} {FILLER * 12}{QUOTE}")
    rows = cli("inspect", run, "--prompt-file", file, "--json").json
    assert "".join(row["token"] for row in rows) == file.read_text()
    model, tokenizer = runs.load(run)
    logits = model(mx.array([tokenizer.encode_prompt(file.read_text(), False)]))[0, -1]
    end = float(mx.logsumexp(logits) - logits[tokenizer.eos_id])
    scored = cli("eval", run, "--data", file, "--stream", "--all", "--json").json
    assert scored["tokens"] == len(rows) + 1
    assert scored["loss"] == pytest.approx(np.mean([*(row["loss"] for row in rows), end]), abs=1e-5)


def test_a_copied_passage_points_at_its_source(cli, run, tmp_path):
    (tmp_path / "a.txt").write_text(FILLER * 3)
    (tmp_path / "b.txt").write_bytes(f"\ufeff{FILLER}\r\n{QUOTE} {FILLER}".encode())
    for text, more, file, start in (
        (f"{FILLER}{QUOTE} {FILLER * 12}{QUOTE}", (), None, len(FILLER)),
        (
            f"He said: {QUOTE}",
            ("--context", tmp_path / "a.txt", "--context", tmp_path / "b.txt"),
            "b.txt",
            len(FILLER) + 1,
        ),
    ):
        rows = cli("inspect", run, "--prompt", text, *more, "--json").json[-len(QUOTE) :]
        for at, row in list(enumerate(rows))[12:]:
            assert row["source"]["offset"] == start + at and row["lookup_share"] > 0.9
            assert row["source"]["line"] == (2 if file else 1)
            assert row["source"]["file"] is None if file is None else row["source"]["file"].endswith(file)
        shown = cli("inspect", run, "--prompt", text, *more).out
        assert "[bold]quickly[/]" in shown and "\x1b" not in shown and "copied passage" in shown


@pytest.mark.parametrize("arch", ["triple", "triple-slot", "gated-delta"])
def test_a_head_keeps_its_gate_to_the_power_of_the_lag(arch):
    model = build_model(arch, d_model=16, layers=2, heads=2)
    for block in model.layers:
        block.mixer.project.weight *= 0
        block.mixer.gate_bias[:, 1] = mx.array([0.0, 2.0])
    expected = (1 / (1 + np.exp([[0.0], [-2.0]]))) ** np.where(len(FILLER) >= LAGS, LAGS, np.nan)
    np.testing.assert_allclose(
        memory_of_heads(model, load_tokenizer("byte"), FILLER), [expected] * 2, rtol=1e-5
    )


def test_the_plot_is_drawn_and_mistakes_are_named(cli, run, tmp_path):
    assert cli("inspect", run, "--prompt", FILLER, "--plot", tmp_path / "heads.png").code == 0
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")
    attention = saved(tmp_path / "attention", "transformer-modern")
    assert "has none" in cli("inspect", attention, "--prompt", "a", "--plot", tmp_path / "no.png").err
    assert "does not have" in cli("inspect", attention, "--prompt", "a", "--context", tmp_path).err
    assert "takes a text" in cli("inspect", run, "--prompt", "").err


def test_a_context_in_python_can_be_a_path(run, tmp_path):
    (file := tmp_path / "a.txt").write_text(FILLER + QUOTE)
    source = inspect(*runs.load(run), QUOTE, context=file)[-1].source
    assert (source.file, source.offset) == (str(file), len(FILLER + QUOTE) - 1)
