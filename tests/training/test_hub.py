"""Runs named by a Hub id, from a stand-in on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from mlx_triple import UserError, runs
from tests.training.support import weights

COMMIT = "c" * 40


@pytest.fixture
def hub(run, tmp_path, monkeypatch):
    """Serves `run` as ada/ferry, and returns the names of the files that were fetched."""
    from huggingface_hub import constants

    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, names = self.path.partition("?")[0], [file.name for file in run.iterdir() if file.is_file()]
            name, status = path.rpartition("/")[2], 200
            if path.startswith("/api/models/ada/ferry/tree"):
                sizes = {name: (run / name).stat().st_size for name in names}
                rows = [{"type": "file", "path": name, "size": sizes[name], "oid": name} for name in names]
                body = json.dumps(rows).encode()
            elif path.startswith("/api/models/ada/ferry"):
                siblings = [{"rfilename": name} for name in names]
                body = json.dumps({"id": "ada/ferry", "sha": COMMIT, "siblings": siblings}).encode()
            elif path.startswith("/ada/ferry/resolve/") and name in names:
                body = (run / name).read_bytes()
                fetched.append(name)
            else:
                status, body = 404, b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        values |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        values["HF_HUB_DISABLE_TELEMETRY"] = True
        for name, value in values.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        runs._download.cache_clear()
        yield fetched
        runs._download.cache_clear()
        server.shutdown()


def test_commands_take_a_hub_id_and_fetch_no_code(cli, hub, run, no_plots):
    (run / runs.MODEL_FILE).write_text("raise SystemExit('executed')")
    assert np.array_equal(weights("ada/ferry"), weights(run))
    sample = ["--prompt=The", "--max-tokens=3", "--temp=0", "--json"]
    assert (
        cli("generate", "hub:ada/ferry", *sample).json["tokens"]
        == cli("generate", run, *sample).json["tokens"]
    )
    assert cli("info", "ada/ferry", "--json").json["d_model"] == 16
    Path("new.txt").write_text("Other words, which the ferry's model has never read before. " * 2)
    assert cli("eval", "ada/ferry", "--data=new.txt", "--json").json["loss"] > 0
    tuning = ["--data=new.txt", "--iters=1", "--batch-size=4", "--json"]
    assert cli("train", "--init-from=ada/ferry", *tuning).json["step"] == 1
    assert set(hub) == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}


def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, run):
    (run / runs.CONFIG).write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match="ada/ferry is not an mlx-triple run"):
        runs.load("ada/ferry")
    assert set(hub) == {"config.json"}


def test_a_name_that_the_hub_lacks_is_explained(hub):
    with pytest.raises(UserError, match="ada/barge is not a run: there is no such folder, and the Hub"):
        runs.load("ada/barge")


@pytest.mark.parametrize("name", ["runs/typo", "here/typo", "a/b/c", "typo"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name, monkeypatch):
    Path("here").mkdir()
    monkeypatch.setattr(runs, "_download", pytest.fail)
    with pytest.raises(UserError, match=r"no such folder$"):
        runs.load(name)
