"""Our command, `mlx_lm.generate` and `mlx_lm.batch_generate` agree with each other and with a full replay."""

import ast
import itertools
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.sample_utils import make_logits_processors, make_sampler

import mlx_triple
from mlx_triple import ARCHITECTURES
from mlx_triple.generation import complete
from mlx_triple.ops import dispatch
from tests.generation.support import TABLE, TEXT, Scripted, mlx_lm_command

TOKENIZERS = ("byte", "minimind", "sentencepiece")
OTHERS = [arch for arch in ARCHITECTURES if arch != "triple"]
CASES = [*(("triple", name) for name in TOKENIZERS), *zip(OTHERS, itertools.cycle(TOKENIZERS))]
PROMPTS = ["", "A", "Ünï </s> <|im_end|> 字", TEXT[200:350]]
NEW = 10


@pytest.mark.parametrize(("arch", "tokenizer"), CASES)
def test_greedy_text_is_the_same_by_every_route(cli, run_of, arch, tokenizer):
    run = run_of(arch, tokenizer)
    flags = ["--temp", 0, "--max-tokens", NEW, "--json"]
    ours = [cli("generate", run, "--prompt", prompt, *flags).json for prompt in PROMPTS]
    texts, tokens = [result["text"] for result in ours], [result["tokens"] for result in ours]
    assert len(set(texts)) > 1

    model, wrapper = mlx_lm.load(str(run), trust_remote_code=True)
    prompts = [wrapper.encode(prompt) for prompt in PROMPTS]
    replay = model(mx.array([prompts[-1] + tokens[-1][:-1]]))[0, -NEW:]
    assert replay.argmax(axis=-1).tolist() == tokens[-1]
    assert [mlx_lm.generate(model, wrapper, prompt, max_tokens=NEW) for prompt in PROMPTS] == texts
    # A small step and batch make rows finish their prompts at different times, and join one that is running.
    batch = mlx_lm.batch_generate(
        model,
        wrapper,
        prompts,
        max_tokens=NEW,
        return_token_ids=True,
        prefill_step_size=32,
        prefill_batch_size=3,
    )
    assert (batch.token_ids, batch.texts) == (tokens, texts)


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_mlx_lm_keeps_a_leading_space_and_byte_zero(run_of, tokenizer):
    run = run_of("triple", tokenizer)
    _, ours = mlx_triple.load(run)
    model = Scripted(ours.encode(" the\0é"), ours)
    wrapper = mlx_lm.utils.load_tokenizer(run)
    assert mlx_lm.generate(model, wrapper, "") == complete(model, ours).samples[0].text == " the\0é"


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_chat_run_gets_its_template_from_both_commands(cli, capsys, run_of, tokenizer):
    run = run_of("triple", tokenizer, chat=True)
    texts = []
    for flags in ([], ["--ignore-chat-template"]):
        flags += ["--prompt", "Why?", "--temp", 0, "--max-tokens", NEW]
        texts.append(cli("generate", run, *flags, "--json").json["text"])
        mlx_lm_command("generate", "--model", run, "--trust-remote-code", "--verbose", "False", *flags)
        assert capsys.readouterr().out == texts[-1] + "\n"
    assert texts[0] != texts[1]


def test_padding_in_a_batch_does_not_count_against_the_position_table(run_of):
    model, wrapper = mlx_lm.load(str(run_of("transformer")), trust_remote_code=True)
    prompts = [wrapper.encode(TEXT[: TABLE - 5]), wrapper.encode(TEXT[:90])]
    cache = model.make_cache()
    model(mx.array([prompts[0][:-3]]), cache)
    caches, rest = [cache, model.make_cache()], [prompts[0][-3:], prompts[1]]
    batch = mlx_lm.batch_generate(model, wrapper, rest, prompt_caches=caches, max_tokens=4)
    assert batch.texts == [mlx_lm.generate(model, wrapper, prompt, max_tokens=4) for prompt in prompts]


def test_chunked_prefill_and_decoding_through_the_kernels_give_the_plain_text(run_of, kernels):
    model, tokenizer = mlx_triple.load(run_of())
    options = {"temp": 0, "max_tokens": 4, "prefill_step_size": 32}
    with dispatch.force("plain"):
        expected = complete(model, tokenizer, TEXT[:64], **options).samples
    assert complete(model, tokenizer, TEXT[:64], **options).samples == expected


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_p": 0.9, "top_k": 20}, {"min_p": 0.05, "xtc_probability": 0.5, "xtc_threshold": 0.05}],
    ids=str,
)
def test_a_seed_gives_what_mlx_lms_sampler_gives_for_it(run_of, filters):
    model, tokenizer = mlx_triple.load(run_of("triple-latent"))
    prompt = tokenizer.encode_prompt("abc")
    ours = complete(model, tokenizer, prompt, max_tokens=24, seed=7, repetition_penalty=1.3, **filters)
    sampler = make_sampler(0.8, **filters, xtc_special_tokens=[10, tokenizer.eos_id])
    penalty = make_logits_processors(repetition_penalty=1.3)
    mx.random.seed(7)
    steps = generate_step(mx.array(prompt), model, max_tokens=24, sampler=sampler, logits_processors=penalty)
    assert [token for token, _ in steps] == ours.samples[0].tokens


def test_seeded_samples_that_end_at_different_times_are_those_of_mlx_lms_batch(run_of):
    model, tokenizer = mlx_triple.load(run_of("transformer-modern"))
    prompt, end = tokenizer.encode_prompt("abc"), tokenizer.eos_id
    ours = complete(model, tokenizer, prompt, max_tokens=20, num_samples=5, seed=3, logit_bias={end: 6.0})
    options = {"sampler": make_sampler(0.8), "logits_processors": make_logits_processors({end: 6.0})}
    batch, theirs = (
        BatchGenerator(model, max_tokens=20, stop_tokens=[[end]], **options),
        [[] for _ in range(5)],
    )
    mx.random.seed(3)
    batch.insert([prompt] * 5)
    while responses := batch.next_generated():
        for response in responses:
            theirs[response.uid] += [response.token] * (response.token != end)
    batch.close()
    assert [sample.tokens for sample in ours.samples] == theirs
    assert len(set(map(len, theirs))) > 2


def test_no_private_name_of_mlx_lm_is_imported_and_none_of_its_classes_is_extended():
    root = Path(mlx_triple.__file__).parents[1]
    for file in (*root.glob("mlx_triple/**/*.py"), *root.glob("cli/**/*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
        names = {alias.name for node in imports if node.module.startswith("mlx_lm") for alias in node.names}
        bases = {ast.unparse(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases}
        assert not any(name.startswith("_") for name in names), file
        assert not names & {base.partition(".")[0] for base in bases}, file
