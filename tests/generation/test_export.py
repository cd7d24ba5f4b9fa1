import ast
import base64
import json
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from huggingface_hub import constants

import mlx_triple
from mlx_triple import runs
from mlx_triple.export import FILES, bundle, export
from mlx_triple.generation import generate
from mlx_triple.ops import dispatch
from tests.generation.servers import running
from tests.generation.support import TEXT, mlx_lm_command

TRAINED = Path(__file__).parents[1] / "fixtures" / "checkpoints" / "format-1-triple"
PROMPT = TEXT[:80]

# A name that is None in sys.modules cannot be imported.
WITHOUT_US = """
import json, sys
for name in ("mlx_triple", "pyarrow", "pydivsufsort", "matplotlib", "scipy_openblas32"):
    sys.modules[name] = None
import mlx_lm
loaded = [mlx_lm.load(run, trust_remote_code=True) for run in sys.argv[2:]]
texts = [mlx_lm.generate(*pair, sys.argv[1], max_tokens=12) for pair in loaded]
(launch,) = [module for name, module in sys.modules.items() if name.endswith(".ops.launch")]
print(json.dumps([texts, launch.read_text("triple_scan.metal")]))
"""


def test_an_export_gives_our_text_without_this_package_and_after_quantizing(run_of, tmp_path):
    folders = [tmp_path / name for name in ("triple", "gated-hybrid", "small")]
    for folder in folders[:2]:
        export(run_of(folder.name), folder)
    flags = ["--mlx-path", folders[2], "-q", "--q-group-size", 32, "--trust-remote-code"]
    mlx_lm_command("convert", "--hf-path", folders[0], *flags)
    command = [sys.executable, "-c", WITHOUT_US, PROMPT, *folders]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    texts, kernel = json.loads(result.stdout)
    originals = [run_of("triple"), run_of("gated-hybrid"), folders[2]]
    assert texts == [generate(*mlx_triple.load(run), PROMPT, temp=0, max_tokens=12) for run in originals]
    assert kernel == bundle.sources()["metal_kernels/triple_scan.metal"]


def test_an_exports_own_kernels_give_our_logits(run_of, tmp_path, kernels, request):
    export(run_of(), tmp_path / "out")
    model, _ = mlx_lm.load(str(tmp_path / "out"), trust_remote_code=True)
    package = type(model).__module__.partition(".")[0]
    assert package != "mlx_triple"
    theirs, their_dispatch = (sys.modules[f"{package}.ops.{name}"] for name in ("launch", "dispatch"))
    launched = set()

    def run(kernel, **arguments):
        launched.add(kernel.file)
        if theirs._gpu():
            return kernel.on_gpu(**arguments)
        return request.getfixturevalue("emulator").launch(kernel, **arguments)

    tokens = mx.array([list(b"abcab abc")])
    with theirs.redirect(run), their_dispatch.force("unchecked"):
        logits = np.array(model(tokens))
    with dispatch.force("plain"):
        expected = np.array(mlx_triple.load(run_of())[0](tokens))
    assert any("scan" in file for file in launched) and any("phrase" in file for file in launched), launched
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_the_exported_source_is_the_model_alone_and_needs_only_what_mlx_lm_brings():
    allowed = {*sys.stdlib_module_names, "mlx", "mlx_lm", "numpy", "transformers"}
    sources = bundle.sources()
    assert not [name for name in sources if name.startswith(("training/", "data/", "generation/", "runs"))]
    for name, text in sources.items():
        for node in ast.parse(text).body if name.endswith(".py") else ():
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= allowed, name
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.partition(".")[0] in allowed, name
    (table,) = [
        node for node in ast.parse(bundle.model_file()).body if ast.unparse(node).startswith("SOURCES")
    ]
    assert ast.literal_eval(table.value) == sources


def test_the_card_has_the_runs_figures_and_nothing_private_comes_along(cli, tmp_path):
    run, out = shutil.copytree(TRAINED, tmp_path / "secret-place"), tmp_path / "shared"
    (run / "notes.txt").write_text("secret")
    (run / runs.MODEL_FILE).write_text("secret = 1")
    assert cli("export", run, "--out", out).code == 0
    assert sorted(file.name for file in out.iterdir()) == sorted(FILES)
    for file in out.iterdir():
        assert (
            b"secret" not in file.read_bytes()
            and str(Path(__file__).parents[2]).encode() not in file.read_bytes()
        )
    last, card = (
        json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]),
        (out / "README.md").read_text(),
    )
    parameters = cli("info", run, "--json").json["parameters"]
    for figure in (f"{last['full_val_loss']:.4f}", f"{last['tokens']:,}", f"{parameters:,}"):
        assert f"| {figure} |" in card


def test_only_an_earlier_export_is_written_over(cli, run_of, tmp_path):
    run, out = shutil.copytree(run_of(), tmp_path / "run"), tmp_path / "out"
    (run / "README.md").write_text("mine")
    assert [cli("export", run, "--out", out).code for _ in range(2)] == [0, 0]
    for taken in (run, tmp_path, run / "README.md"):
        assert "choose another --out" in cli("export", run, "--out", taken).err
    assert (run / "README.md").read_text() == "mine"
    assert "--out" in cli("export", run).err and "Hub id" in cli("export", run, "--push", "../x").err


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in on loopback for the real client: which repositories are private, and the last commit."""
    seen = SimpleNamespace(private={}, files={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/api/models/").partition("?")[0]
            self.reply({"id": name, "private": seen.private[name]})

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                seen.private.setdefault(
                    name, bool(asked.get("private")) or asked.get("visibility") == "private"
                )
                self.reply({"url": f"{url}/{name}"})
            elif "/preupload/" in self.path:
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                self.reply({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
            elif "/commit/" in self.path:
                files = [
                    line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"
                ]
                seen.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
                self.reply({"commitUrl": f"{url}/me/model/commit/0", "commitOid": "0"})
            else:
                self.reply({})

        def reply(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *args):
            pass

    with running(HTTPServer(("127.0.0.1", 0), Handler)) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"no_proxy": "127.0.0.1", "HF_TOKEN": "made-up"}.items():
            monkeypatch.setenv(name, value)
        settings = {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in {**settings, "HF_HUB_CACHE": str(tmp_path / "hub")}.items():
            monkeypatch.setattr(constants, name, value)
        yield seen


def test_an_upload_is_the_export_and_is_private_unless_told_otherwise(cli, run_of, tmp_path, hub):
    def push(name, *flags):
        hub.files = {}
        return cli("export", run_of(), "--push", name, *flags)

    result = push("me/model", "--out", tmp_path / "out")
    assert result.code == 0 and "/me/model, privately" in result.err, result.err
    assert hub.files == {name: (tmp_path / "out" / name).read_bytes() for name in FILES}
    assert b"--model me/model" in hub.files["README.md"]
    assert push("me/open", "--public").code == 0 and hub.private == {"me/model": True, "me/open": False}
    assert "add --public" in push("me/open").err and not hub.files
    assert "is private" in push("me/model", "--public").err and not hub.files
