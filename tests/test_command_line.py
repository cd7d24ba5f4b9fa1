"""What the parser and the entry point do for every command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.support import TEXT, flags, refusal

RUN = TEXT.parent / "checkpoints" / "format-1-triple"
CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture(autouse=True)
def _two_texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("One text, which tells of apples and of the trees that bear them.")
    Path("b.txt").write_text("Another, about boats.")


@pytest.mark.parametrize(
    "words",
    [
        [RUN, "--data", "a.txt", "b.txt"],
        ["--data", "a.txt", "b.txt", RUN],
        ["--data", "a.txt", RUN, "b.txt"],
        ["--data=a.txt", "b.txt", "--seq-len", "32", RUN],
        ["--data", "a.txt", "b.txt", "--", RUN],
    ],
)
def test_several_paths_may_follow_a_flag_and_the_run_may_stand_anywhere(cli, words):
    assert (
        cli("eval", "--json", *words).json == cli("eval", RUN, "--data=a.txt", "--data=b.txt", "--json").json
    )


def test_train_and_nested_commands_take_several_paths(cli):
    assert (
        cli("train", "--out=run", "--data", "a.txt", "b.txt", *flags(data=None, iters=1), "--json").code == 0
    )
    saved = json.loads(Path("run/settings.json").read_text())["data"]["data"]
    assert [Path(path).name for path in saved] == ["a.txt", "b.txt"]
    stats = ["trie", "stats", "--depth=4", "--json", "--data", "a.txt"]
    assert cli(*stats, "b.txt").json == cli(*stats, "--data", "b.txt").json != cli(*stats).json
    assert cli(*stats, "--depth", "4", "b.txt").code == 2


@pytest.mark.parametrize(
    "words",
    [
        ["train", "--data", f"{CLEAR_SCREEN}.txt"],
        ["generate", CLEAR_SCREEN],
        ["info", "a", CLEAR_SCREEN],
        ["info", f"--{CLEAR_SCREEN}"],
        [CLEAR_SCREEN],
    ],
)
def test_escape_codes_in_errors_are_spelled_out(cli, words):
    result = cli(*words)
    assert result.code and "\\x1b[2J" in result.err and CLEAR_SCREEN not in result.err


def test_escape_codes_in_notices_and_tables_are_spelled_out(capsys):
    from mlx_triple.cli.common import console, print_table

    console.print(CLEAR_SCREEN)
    print_table([CLEAR_SCREEN], [[CLEAR_SCREEN]])
    shown = "".join(capsys.readouterr())
    assert shown.count("\\x1b[2J") == 3 and CLEAR_SCREEN not in shown


@pytest.mark.parametrize(
    "words, cause",
    [
        (["info", "--layers=1000000"], "at most 1,000 layers"),
        (["info", "--vocab-size=10000000000"], "at most 16,777,216"),
        (["info", "--d-model=10000000000"], "at most 16,777,216"),
        (["train", "--epochs=1e300"], "epochs must be at most"),
        (["train", "--epochs=1e15", "--data", TEXT, "--batch-size=1"], "--epochs 1e+15 is"),
    ],
)
def test_absurd_numbers_are_refused(cli, words, cause):
    assert cause in refusal(cli(*words))


@pytest.mark.parametrize("module", ["typer", "mlx.nn"])
def test_ctrl_c_during_an_import_leaves_no_traceback(module):
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
def interrupt(event, args):
    if event == "import" and args[0] == {module!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            raise ImportError("initialisation failed") from error
sys.addaudithook(interrupt)
from mlx_triple.cli.main import main
main(["info"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
