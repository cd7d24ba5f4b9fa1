"""`--context` and the phrase lookup through every way of decoding."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import mlx_triple
from mlx_triple import runs
from mlx_triple.data.context import load_context
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.generation import complete, generate
from tests.generation.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

OPENING, SECRET = "The code of the vault's door is: ", "7fQ-x9Lw"
GREEDY = {"temp": 0, "max_tokens": len(SECRET)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Untrained, so that it copies a long match and knows nothing else."""
    mx.random.seed(0)
    folder = tmp_path_factory.mktemp("copier")
    model = mlx_triple.build_model("triple", d_model=32, layers=1, heads=2, state_dim=8)
    runs.save_model(folder, model, load_tokenizer("byte"))
    return folder


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text(f"Nothing here.\n{OPENING}{SECRET}\n", encoding="utf-16")
    return tmp_path / "notes.txt"


def ask(client, prompt):
    return client.completions.create(model="any", prompt=prompt, max_tokens=len(SECRET)).choices[0].text


def test_every_route_copies_from_the_context(cli, run, notes, monkeypatch):
    model, tokenizer = mlx_triple.load(run)
    assert generate(model, tokenizer, OPENING, **GREEDY) != SECRET
    index = load_context(notes, tokenizer, encoding="utf-16")
    samples = complete(model, tokenizer, OPENING, context=index, num_samples=2, **GREEDY).samples
    assert [sample.text for sample in samples] == [SECRET] * 2
    flags = ["--context", notes, "--encoding", "utf-16", "--temp", 0, "-m", len(SECRET)]
    assert cli("generate", run, "-p", OPENING, *flags).out == SECRET + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(OPENING.encode("utf-16"))))
    assert cli("chat", run, *flags).out == SECRET + "\n"
    with serving(run, context=[notes], encoding="utf-16") as client:
        assert ask(client, OPENING) == SECRET
    notes.write_text(OPENING + SECRET)
    assert generate(model, tokenizer, OPENING, context=notes, **GREEDY) == SECRET


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_a_run_without_the_lookup_refuses_a_context(cli, run_of, notes, command):
    result = cli(command, run_of("triple-latent"), "--context", notes, *["-p", "a"] * (command == "generate"))
    assert result.code == 1 and "phrase lookup" in result.err


def test_no_request_copies_from_another(run):
    alone = generate(*mlx_triple.load(run), OPENING, **GREEDY)
    prompts = [f"{OPENING}{SECRET}\n{OPENING}", OPENING] * 4
    with serving(run) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: ask(client, prompt), prompts)) == [SECRET, alone] * 4
        assert ask(client, OPENING) == alone != SECRET


def test_the_temperature_sharpens_the_network_and_not_the_copying(run):
    model, tokenizer = mlx_triple.load(run)
    ids = mx.array([tokenizer.encode_prompt("aX a")])
    prediction = model.predict(ids, None, model.search(ids))
    wanted, sharpened = (
        np.array(mx.softmax(logits[0, -1] / 0.2)) for logits in (prediction.logits(0.2), prediction.logits())
    )
    samples = complete(model, tokenizer, ids[0].tolist(), temp=0.2, max_tokens=1, num_samples=400, seed=0)
    likeliest = int(sharpened.argmax())
    share = np.mean([sample.tokens == [likeliest] for sample in samples.samples])
    assert share == pytest.approx(wanted[likeliest], abs=0.08) and sharpened[likeliest] > share + 0.16


def test_the_repetition_penalty_breaks_a_loop_that_the_lookup_is_sure_of(run):
    model, tokenizer = mlx_triple.load(run)
    assert generate(model, tokenizer, "ab" * 40, **GREEDY) == "abababab"
    penalised = generate(model, tokenizer, "ab" * 40, repetition_penalty=10, seed=0, max_tokens=8)
    assert not penalised.startswith("abab")


@pytest.mark.parametrize("given_trust", [True, False])
def test_an_unlikely_phrase_is_copied_against_the_scorer_only_with_given_trust(given_trust):
    """To a network that is tuned on replies alone, the chat template is such a phrase."""
    mx.random.seed(0)
    model = mlx_triple.build_model("triple", d_model=32, layers=1, given_trust=given_trust)
    model.phrases.from_rank[:, -1] = -100.0
    reply = generate(model, load_tokenizer("byte"), "\nassistant:\nY.\nassistant:\n", temp=0, max_tokens=1)
    assert (reply == "Y") == given_trust


@pytest.mark.parametrize(("period", "start"), [("-", 16), (f"{SECRET}, and then: {OPENING}", 130)])
def test_a_sample_leaves_a_loop_that_greedy_text_stays_in(run, period, start):
    model, tokenizer = runs.load(run)
    text, options = period * 400, {"max_tokens": 300, "ignore_eos": True}
    prompt, loop = text[:start], list(text[start : start + 300].encode())
    assert complete(model, tokenizer, prompt, temp=0, **options).samples[0].tokens == loop
    for sample in complete(model, tokenizer, prompt, temp=1, seed=0, num_samples=3, **options).samples:
        assert sample.tokens[:16] == loop[:16] and sample.tokens[-100:] != loop[-100:]
