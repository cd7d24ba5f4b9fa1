"""mlx-lm's own commands on a folder that `train` wrote, and what a fresh process imports on the way."""

import json
import subprocess
import sys

import mlx_lm
import pytest

from tests.generation.support import TEXT, mlx_lm_command

PROMPT = "    def format"
GREEDY = ["--temp", 0, "--max-tokens", 24]

# Prints which heavy packages are loaded after --help, and after the last step of a training run.
TRAIN = """
import contextlib, json, sys
from mlx_triple.cli.main import main

def loaded():
    return [name for name in ("mlx", "numpy", "mlx_lm", "transformers", "matplotlib") if name in sys.modules]

with contextlib.suppress(SystemExit):
    main(["--help"])
seen = {"help": loaded()}

from mlx_triple.training.loop import Trainer
run = Trainer.run

def watched(*args, **kwargs):
    for result in run(*args, **kwargs):
        seen["train"] = loaded()
        yield result

Trainer.run = watched
try:
    main(sys.argv[1:])
finally:
    print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, text_file):
    run = tmp_path_factory.mktemp("trained") / "run"
    flags = [
        "--d-model",
        "64",
        "--layers",
        "1",
        "--iters",
        "60",
        "--batch-size",
        "8",
        "--seq-len",
        "32",
        "--json",
    ]
    command = [sys.executable, "-c", TRAIN, "train", "--data", text_file, "--out", run, *flags]
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0, process.stderr
    return run, json.loads(process.stdout.splitlines()[-1])


@pytest.fixture
def run(trained):
    return trained[0]


@pytest.fixture
def ours(cli):
    return lambda run, prompt=PROMPT: cli("generate", run, "--prompt", prompt, *GREEDY, "--json").json["text"]


@pytest.fixture
def theirs(capsys):
    def generate(*flags, prompt=PROMPT):
        capsys.readouterr()
        mlx_lm_command(
            "generate", "--trust-remote-code", "--verbose", "False", "--prompt", prompt, *GREEDY, *flags
        )
        return capsys.readouterr().out.removesuffix("\n")

    return generate


def test_help_imports_nothing_heavy_and_training_on_bytes_no_transformers(trained):
    seen = trained[1]
    assert set(seen["help"]) <= {"mlx"}  # whose BLAS is replaced on Linux, in a hundredth of a second
    assert "mlx" in seen["train"] and not {"mlx_lm", "transformers"} & set(seen["train"])


def test_generate(run, ours, theirs):
    assert theirs("--model", run) == ours(run) != ""


@pytest.mark.parametrize("arch", ["trained", "triple", "transformer-plus-triple", "gated-hybrid"])
def test_cache_prompt(run, run_of, cli, theirs, tmp_path, arch):
    run, file = run if arch == "trained" else run_of(arch), tmp_path / "cache.safetensors"
    mlx_lm_command(
        "cache_prompt",
        "--model",
        run,
        "--trust-remote-code",
        "--prompt",
        TEXT[:99],
        "--prompt-cache-file",
        file,
    )
    model, wrapper = mlx_lm.load(str(run), trust_remote_code=True)
    # mlx-lm encodes each part as a text of its own, so the second starts with BOS too.
    whole = wrapper.encode(TEXT[:99]) + wrapper.encode(PROMPT)
    assert theirs("--prompt-cache-file", file) == mlx_lm.generate(model, wrapper, whole, max_tokens=24)


def test_convert_then_generate_and_score(run, cli, ours, theirs, text_file, tmp_path):
    small = tmp_path / "small"
    mlx_lm_command("convert", "--hf-path", run, "--mlx-path", small, "-q", "--trust-remote-code")
    assert theirs("--model", small) == ours(small) != ""
    before, after = (cli("info", folder, "--json").json for folder in (run, small))
    assert after["parameters"] == before["parameters"] and after["quantization_bits"] == 4
    assert after["weight_bytes"] < before["weight_bytes"] / 2
    (tmp_path / "a.txt").write_text(TEXT[:2000])
    before, after = (
        cli("eval", folder, "--data", tmp_path / "a.txt", "--all", "--json").json for folder in (run, small)
    )
    assert after["loss"] == pytest.approx(before["loss"], rel=0.05)


@pytest.mark.parametrize(
    ("arch", "tokenizer", "chat"),
    [("transformer-plus-triple", "sentencepiece", False), ("assoc-concat", "byte", True)],
)
def test_convert_keeps_other_models_and_tokenizers(run_of, ours, theirs, tmp_path, arch, tokenizer, chat):
    flags = ["--mlx-path", tmp_path / "small", "-q", "--q-group-size", 32, "--trust-remote-code"]
    mlx_lm_command("convert", "--hf-path", run_of(arch, tokenizer, chat), *flags)
    assert theirs("--model", tmp_path / "small") == ours(tmp_path / "small")


def test_lora_learns_a_phrase_and_the_fused_model_is_a_run(run, cli, ours, theirs, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "the quick brown fox"}\n' * 2)
    adapters, fused = tmp_path / "adapters", tmp_path / "fused"
    shared = ["--model", run, "--trust-remote-code", "--adapter-path", adapters]
    flags = ["--iters", 60, "--batch-size", 1, "--num-layers", -1, "--learning-rate", 5e-4]
    mlx_lm_command("lora", *shared, "--train", "--data", tmp_path, *flags)
    mlx_lm_command("fuse", *shared, "--save-path", fused)
    assert theirs(*shared, prompt="the q") == ours(fused, "the q") != ours(run, "the q")
    before, after = (
        cli("eval", folder, "--data", tmp_path / "train.jsonl", "--json").json for folder in (run, fused)
    )
    assert after["loss"] < 0.8 * before["loss"]
