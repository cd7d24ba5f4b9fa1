import io
import random
import subprocess
import sys
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

import mlx_triple
from mlx_triple import UserError
from mlx_triple.cli.common import console
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.generation import complete, generate
from mlx_triple.generation import step as generation_step
from mlx_triple.generation.streaming import TextStream
from mlx_triple.support.terminal import printable
from tests.generation.support import TABLE, TEXT, Scripted

BYTES = load_tokenizer("byte")


@pytest.fixture
def saying(cli, monkeypatch):
    """Run `generate` on a model that says the given bytes."""

    def run(script, *flags):
        monkeypatch.setattr(mlx_triple, "load", lambda _: (Scripted(script), BYTES))
        return cli("generate", "any", "--prompt", "", *flags)

    return run


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_streamed_pieces_join_to_the_decoded_bytes():
    draw = random.Random(0)
    parts = [b" ", b"\0", b"\xff", b"\x80", b"\xe5", "é".encode(), "字".encode(), "🙂".encode(), b"\xf0\x9f"]
    for _ in range(300):
        data = b"".join(draw.choices(parts, k=draw.randrange(8)))
        stream = TextStream(BYTES)
        assert "".join(map(stream.add, data)) + stream.finish() == data.decode(errors="replace")


def test_text_is_passed_on_a_whole_character_at_a_time():
    pieces = []
    result = complete(Scripted(" 🙂!".encode()), BYTES, on_text=lambda _, text: pieces.append(text))
    assert pieces == [" ", "🙂", "!"]
    assert (result.samples[0].finish_reason, len(result.samples[0].tokens)) == ("stop", 6)


@pytest.mark.parametrize("samples", [1, 2])
def test_an_emoji_cut_by_max_tokens_becomes_one_replacement_character(saying, samples):
    result = saying("a🙂".encode(), "--max-tokens", 4, "--num-samples", samples, "--json").json
    assert (result["text"], result["tokens"]) == ("a\ufffd", list("a🙂".encode()[:4]))
    assert result["finish_reason"] == "length"


def test_output_is_printed_as_text_and_is_exact_in_json(saying):
    script = b" \0\xff\x1b[/b]\r\x07\xc2\x9b\t\n"
    result = saying(script)
    assert result.out == " \\x00\ufffd\\x1b[/b]\\x0d\\x07\\x9b\t\n\n"
    assert all(word in result.err for word in ("prompt: 1 tokens", "tokens/s", "peak memory"))
    assert saying(script, "--json").json["text"] == script.decode(errors="replace")
    assert "\x1b" not in saying(script, "--num-samples", 2).out


def test_printable_leaves_ordinary_text_alone():
    assert printable("é 字\t🙂\n[bold]\\") == "é 字\t🙂\n[bold]\\"


def test_ignore_eos_goes_on(saying):
    assert saying(b"ab", "--ignore-eos", "--max-tokens", 5, "--json").json["text"] == "abab"


@pytest.mark.parametrize(("prompt", "length"), [("", 1), ("a", 2), ("\0", 2), ("\udcff", 2), ("<s>", 4)])
def test_odd_prompts_are_read_byte_for_byte_after_bos(cli, run_of, prompt, length):
    result = cli("generate", run_of(), "--prompt", prompt, "--max-tokens", 3, "--temp", 0, "--json").json
    assert (result["prompt_tokens"], len(result["tokens"])) == (length, 3)
    assert result["tokens_per_second"] > 0


def test_a_prompt_is_the_same_from_a_flag_a_file_or_standard_input(cli, run_of, tmp_path, monkeypatch):
    def outcome(*flags):
        result = cli("generate", run_of(), *flags, "--max-tokens", 6, "--temp", 0, "--json").json
        return result["prompt_tokens"], result["tokens"]

    expected = outcome("--prompt", " café\nb\n")
    file = tmp_path / "prompt.txt"
    for saved, encoding in (("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("latin-1", "latin-1")):
        file.write_bytes(" café\r\nb\r\n".encode(saved))
        assert outcome("--prompt-file", file, "--encoding", encoding) == expected
    for flags in ([], ["--prompt", "-"]):
        pipe(monkeypatch, " café\nb\n".encode())
        assert outcome(*flags) == expected
    refused = cli("generate", run_of(), "--prompt-file", file)
    assert refused.code == 1 and "0xe9" in refused.err and "--encoding" in refused.err


def test_a_seed_reproduces_and_an_unseeded_sample_reports_its_own(cli, run_of):
    def sample(*flags):
        return cli("generate", run_of(), "-p", "a", "-m", 16, "-n", 3, *flags, "--json").json

    first = sample("--seed", 5)["samples"]
    assert first == sample("--seed", 5)["samples"] != sample("--seed", 6)["samples"]
    assert len({one["text"] for one in first}) == 3
    fresh = sample()
    assert sample()["samples"] != fresh["samples"] == sample("--seed", fresh["seed"])["samples"]


def test_generating_leaves_the_mode_and_the_random_state_alone(run_of):
    model, tokenizer = mlx_triple.load(run_of("triple-latent"))
    expected = generate(model, tokenizer, "a", max_tokens=8, seed=1)
    model.train()
    mx.random.seed(2**40 + 3)
    draw = mx.random.uniform().item()
    mx.random.seed(2**40 + 3)
    assert generate(model, tokenizer, "a", max_tokens=8, seed=1) == expected
    assert model.training and mx.random.uniform().item() == draw


def test_top_k_above_the_vocabulary_filters_nothing_and_one_is_greedy(run_of):
    model, tokenizer = mlx_triple.load(run_of())

    def text(**options):
        return generate(model, tokenizer, "a", max_tokens=12, seed=0, **options)

    assert text(top_k=10**6) == text(top_k=259) == text() != text(temp=0)
    assert text(top_k=1) == text(temp=1e-300) == text(temp=0)


@pytest.mark.parametrize("arch", ["triple", "transformer", "transformer-modern"])
@pytest.mark.parametrize("prompt", ["", TEXT[:70]], ids=["empty", "long"])
def test_batched_and_chunked_samples_equal_a_single_one(run_of, arch, prompt):
    model, tokenizer = mlx_triple.load(run_of(arch))
    options = {"temp": 0, "max_tokens": 12, "repetition_penalty": 50}
    (single,) = complete(model, tokenizer, prompt, **options).samples
    assert len(set(single.tokens)) == 12
    batch = complete(model, tokenizer, prompt, num_samples=3, prefill_step_size=16, **options)
    assert batch.samples == [single] * 3


@pytest.mark.parametrize("samples", [1, 2])
def test_the_default_length_fits_a_position_table_and_a_longer_request_is_refused(cli, run_of, samples):
    def ask(prompt_bytes, *flags):
        prompt = "a" * prompt_bytes
        return cli("generate", run_of("transformer"), "-p", prompt, "-n", samples, "--temp", 0, *flags)

    for flags in ([], ["-m", -1], ["-m", 5]):
        assert len(ask(TABLE - 6, *flags, "--json").json["tokens"]) == 5
    for refused, advice in ((ask(TABLE - 6, "-m", 6), "at most 5"), (ask(TABLE), "shorten the prompt")):
        assert (refused.code, refused.out) == (1, "")
        assert f"position table of {TABLE}" in refused.err and advice in refused.err


@pytest.mark.parametrize("arch", ["triple", "gated-hybrid", "triple-slot"])
def test_decoding_holds_no_more_memory_as_it_goes(run_of, arch):
    model, tokenizer = mlx_triple.load(run_of(arch))
    used = []

    def record(*_):
        mx.synchronize()
        used.append(mx.get_active_memory())

    complete(model, tokenizer, max_tokens=90, temp=0, on_text=record)
    assert min(used[-20:]) <= max(used[10:30])


@pytest.mark.parametrize("arch", ["triple", "transformer-modern", "triple-latent"])
def test_the_compiled_step_gives_the_same_text(run_of, monkeypatch, arch):
    model, tokenizer = mlx_triple.load(run_of(arch))
    texts, calls = [], []
    for compiled in (False, True):
        monkeypatch.setattr(generation_step.Step, "_pays", lambda *_, answer=compiled: answer)
        with mock.patch.object(type(model), "predict", autospec=True, side_effect=type(model).predict) as spy:
            texts.append(
                [generate(model, tokenizer, prompt, max_tokens=30, seed=0) for prompt in ("", "abc")]
            )
        calls.append(spy.call_count)
    assert texts[0] == texts[1]
    assert (calls[1] < 10) == (arch == "triple") and calls[0] >= 60


def test_a_cpu_waits_for_no_compiler_at_first_and_later_compiles_from_the_first_token(
    run_of, monkeypatch, tmp_path
):
    model, _ = mlx_triple.load(run_of())
    monkeypatch.setenv("MLX_CPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(generation_step, "EAGER_STEPS", 3)
    monkeypatch.setattr(mx, "default_device", lambda: mx.cpu)

    def choices(count, batched=False):
        step = generation_step.Step(model)
        return [step._pays(batched) for _ in range(count)]

    assert [choices(2), choices(2), choices(2)] == [[False, False], [False, True], [True, True]]
    assert choices(1, batched=True) == [False]
    monkeypatch.setenv("MLX_CPU_CACHE_DIR", str(next(tmp_path.iterdir()) / "unwritable"))
    assert choices(4) == [False, False, False, True]


def test_a_terminal_is_told_of_the_pause_only_by_the_command_that_meets_it(
    cli, run_of, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLX_CPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(generation_step, "EAGER_STEPS", 4)
    monkeypatch.setattr(
        generation_step, "mx", mock.Mock(wraps=mx, compile=lambda step: step, int32=mx.int32, __version__="0")
    )
    monkeypatch.setattr(type(console), "is_terminal", True)
    flags = ["generate", run_of(), "-p", "a", "-m", 2, "--temp", 0]
    assert ["may pause" in cli(*flags).err for _ in range(4)] == [False, False, True, False]


def test_the_command_does_not_import_transformers_and_mlx_lm_still_works_after_it(run_of):
    program = (
        "import contextlib, sys; from mlx_triple.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(sys.argv[1:])\n"
        "assert 'transformers' not in sys.modules\n"
        "import mlx_lm; assert callable(mlx_lm.generate)"
    )
    flags = ["generate", run_of("transformer-modern"), "-p", "a", "-m", "2", "--top-k", "3", "-n", "2"]
    result = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert result.returncode == 0 and "generation: 4 tokens" in result.stderr, result.stderr


def test_attention_refuses_a_prompt_that_it_could_not_finish(cli, run_of):
    result = cli("generate", run_of("transformer-modern"), "--prompt", "a" * 1_100_000)
    assert result.code == 1 and "1,100,001 tokens" in result.err and "65,536" in result.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.5}, "did you mean temp"),
        ({"max_new_tokens": 5}, "did you mean max_tokens"),
        ({"temp": "hot"}, "temp must be a number"),
        ({"top_k": 2.5}, "top-k must be a whole number"),
        ({"max_tokens": 2.5}, "max-tokens"),
        ({"logit_bias": {259: 1}}, "from 0 to 258"),
        ({"cache": []}, "PromptCache"),
        ({"context": "notes.txt"}, "phrase lookup"),
    ],
)
def test_a_bad_keyword_is_named(options, message):
    with pytest.raises(UserError, match=message):
        generate(Scripted(b"a"), BYTES, "", **options)


def test_presence_and_frequency_penalties_count_the_whole_reply_and_not_the_prompt(run_of):
    model, tokenizer = mlx_triple.load(run_of("triple-latent"))
    prompt = tokenizer.encode_prompt(TEXT[:60])
    for presence, frequency in ((1.5, 0), (0, 0.7)):
        options = {"presence_penalty": presence, "frequency_penalty": frequency, "ignore_eos": True}
        tokens = complete(model, tokenizer, prompt, temp=0, max_tokens=60, **options).samples[0].tokens
        logits = np.array(model(mx.array([prompt + tokens[:-1]]))[0, -60:])
        counts = np.cumsum(np.eye(259)[tokens], axis=0) - np.eye(259)[tokens]
        assert (logits - presence * (counts > 0) - frequency * counts).argmax(axis=1).tolist() == tokens
        assert logits.argmax(axis=1).tolist() != tokens


@pytest.mark.parametrize(
    "flags",
    [
        ("--temp", -1),
        ("--temp", "nan"),
        ("--top-p", 2),
        ("--top-k", -1),
        ("--min-p", 1.5),
        ("--seed", -1),
        ("--max-tokens", 0),
        ("--num-samples", 10**6),
        ("--prefill-step-size", 0),
        ("--repetition-penalty", -1),
        ("--prompt-file", "x"),
    ],
)
def test_a_bad_flag_is_named(cli, run_of, flags):
    result = cli("generate", run_of(), "--prompt", "a", *flags)
    assert (result.code, result.out) == (1, "") and flags[0][2:] in result.err


@pytest.mark.parametrize("ids", [[], [259], [-1]])
def test_ids_outside_the_vocabulary_are_refused(ids):
    with pytest.raises(UserError, match="from 0 to 258"):
        generate(Scripted(b"a"), BYTES, ids)
