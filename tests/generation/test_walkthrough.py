"""The commands of docs/chat-model.md, as they stand there, at a small size."""

import io
import json
import re
import shlex
import sys
from pathlib import Path

import mlx_triple
from mlx_triple import runs
from mlx_triple.data import downloads
from tests.generation.support import TEXT, mlx_lm_command

PAGE = Path(__file__).parents[2] / "docs" / "chat-model.md"
COLOURS = {"plum": "purple", "lime": "green"}


def test_from_text_to_a_shared_chat_model(cli, capsys, monkeypatch, tmp_path, shared_data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(downloads, "minimind_tokenizer", lambda: shared_data / "minimind" / "tokenizer.json")
    Path("books").mkdir()
    Path("books/one.txt").write_text(TEXT)
    with Path("chats.jsonl").open("w") as file:
        for number in range(40):
            for fruit, colour in COLOURS.items():
                turns = [("system", "Answer briefly.")] * (number % 2) + [("user", f"{number}: {fruit}?")]
                turns.append(("assistant", f"It is {colour}."))
                print(json.dumps({"conversations": [{"role": r, "content": c} for r, c in turns]}), file=file)
    block = re.search(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    pretrain, tune, chat, export, friend = filter(
        None, (shlex.split(line, True) for line in block.splitlines())
    )
    quick = ["--batch-size", 4, "--sample-tokens", 0]

    assert cli(*pretrain[1:], *quick, "--d-model", 32, "--layers", 1, "--iters", 10).code == 0
    assert cli(*tune[1:], *quick, "--iters", 60, "--learning-rate", 0.02).code == 0
    assert [runs.model_config(f"runs/{name}").given_trust for name in ("base", "chat")] == [True, False]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"7: plum?\n")))
    reply = cli(*chat[1:], "--temp", 0, "--max-tokens", 30)
    assert re.search(r"It is (purple|green)\.\n$", reply.out) and not reply.err
    assert cli(*export[1:]).code == 0
    mlx_lm_command(friend[0].removeprefix("mlx_lm."), *friend[1:], "--verbose", "False", "--max-tokens", 30)
    ours = mlx_triple.generate(*mlx_triple.load("runs/chat"), "Hello", temp=0, max_tokens=30)
    assert capsys.readouterr().out == ours + "\n"
