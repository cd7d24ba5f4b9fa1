import json

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import UserError, make_config
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.training import job
from mlx_triple.training.plan import make_source
from mlx_triple.training.recipe import Recipe
from mlx_triple.trie.config import TrieConfig, resolve
from tests.trie.brute_force import BruteTrie

pytestmark = pytest.mark.usefixtures("uncompiled")

ROWS = ["to be or not to be", "or not", "to be, that is", "not to be"]
MODEL = ["--arch", "transformer-modern", "--d-model", 8, "--layers", 2, "--heads", 2]


def counts(stats):
    return stats["radix_nodes"], stats["events"], stats["decision_events"]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(np.random.default_rng(0).choice(["ab", "ba ", "cab", "abc "], 150)))
    return path


def test_stats_reproduces_the_published_counts(cli, shared_data):
    command = ["trie", "stats", "--data", shared_data / "tinyshakespeare" / "input.txt", "--json"]
    stats = cli(*command, "--depth", 32).json
    assert (stats["tokens"], *counts(stats)) == (1_115_394, 1_666_214, 27_046_236, 2_225_615)
    assert (round(stats["mean_d_split"], 4), round(stats["predicted_d_split"], 2)) == (9.7063, 10.04)
    assert stats["suggested_depth"] == 31
    assert counts(cli(*command, "--max-tokens", 100_000).json)[:2] == (148_951, 2_596_401)


@pytest.mark.parametrize("tokenizer", ["byte", "minimind"])
def test_stats_keeps_windows_inside_their_documents(cli, tmp_path, request, tokenizer):
    spec = tokenizer if tokenizer == "byte" else request.getfixturevalue("shared_data") / tokenizer
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in ROWS))
    documents = [load_tokenizer(spec).encode(row) for row in ROWS]
    command = ["trie", "stats", "--data", path, "--tokenizer", spec, "--depth", 3, "--json"]
    limit = len(documents[0]) + len(documents[1]) + 3
    for flags, kept in [([], documents), (["--max-tokens", limit], [*documents[:2], documents[2][:3]])]:
        stats, brute = cli(*command, *flags).json, BruteTrie(kept, 3)
        assert stats["tokens"] == sum(map(len, kept))
        assert counts(stats) == (len(brute.radix_nodes), len(brute.events), len(brute.within(0)))
    whole = cli(*command).json
    assert whole["assumed_entropy"] == pytest.approx(2 * len("".join(ROWS)) / whole["tokens"])


def test_stats_prints_and_plots(cli, text, tmp_path):
    result = cli("trie", "stats", "--data", text, "--plot", tmp_path / "split.svg")
    assert result.code == 0
    assert all(part in result.out for part in ("assumed", "measured", "suggested depth", "####", "buffer"))
    assert "predicted, H = 2.00 assumed" in (tmp_path / "split.svg").read_text()


@pytest.mark.parametrize("content", ["ab", "a" * 500])
def test_stats_of_a_text_with_no_unique_window(cli, tmp_path, content):
    (tmp_path / "text.txt").write_text(content)
    command = ["trie", "stats", "--data", tmp_path / "text.txt"]
    assert cli(*command, "--json").json["mean_d_split"] is None
    assert "Only 0% of the windows are unique" in cli(*command).err


def test_the_trie_holds_no_held_out_text(text):
    corpus = prepare_corpus(DataConfig([text], val_fraction=0.3), load_tokenizer("byte"), 8)
    config = TrieConfig("trie", depth=8, mass_weight="linear", super_epochs=3, warmup_super_epochs=1)
    source, recipe = make_source(config, corpus.train, make_config("triple"), Recipe(), 0, None)
    assert (recipe.iters, recipe.warmup) == (3 * source.steps_per_epoch, source.steps_per_epoch)
    brute = BruteTrie(corpus.train.segments(), 8)
    total = sum(source.step(index).total_weight for index in range(source.steps_per_epoch))
    assert total == sum(map(brute.mass, brute.events)) < 8 * len(corpus.train)


@pytest.mark.parametrize(
    "options",
    [
        "--objective trie --depth 8 --super-epochs 2 --mass-weight log --joint-mass exact --entropy-weight 1 "
        "--group-prefix 2 --subtree-dropout 0.3 --decision-buffer 1 --routing per-layer --routing-depth 2,4",
        "--iters 8 --seq-len 8 --routing per-leaf",
    ],
    ids=["trie", "routed windows"],
)
def test_resume_is_exact(cli, text, tmp_path, monkeypatch, options):
    command = ["train", "--data", text, *MODEL, *options.split(), "--save-every", 3, "--json", "--out"]
    whole = cli(*command, tmp_path / "whole").json

    class Crash(Exception):
        pass

    def crash_at_step_5(recipe, step, rate_factor=Recipe.rate_factor):
        if step == 5:
            raise Crash
        return rate_factor(recipe, step)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Recipe, "rate_factor", crash_at_step_5)
        cli(*command, tmp_path / "resumed")
    resumed = cli("train", "--out", tmp_path / "resumed", "--resume", "--json").json
    assert 0 < resumed["resumed_from"] < resumed["step"] == whole["step"]
    expected, found = (mx.load(str(tmp_path / name / "model.safetensors")) for name in ("whole", "resumed"))
    # A GPU adds up the embedding's gradient atomically, in no fixed order.
    tolerance = 1e-5 if mx.default_device() == mx.gpu else 0
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch triple-latent --routing per-leaf", "has neither"),
        ("--decision-buffer 0", "--decision-buffer needs --objective trie"),
        ("--routing static", "needs one --routing-depth"),
        ("--routing static --routing-depth x", "whole numbers"),
        ("--routing static --routing-depth 500", "would never train"),
        ("--routing-depth 4", "needs --routing"),
        ("--routing-sharpness 2", "needs --routing"),
        ("--objective trie --joint-mass exact", "needs --mass-weight"),
        ("--objective trie --depth 8 --seq-len 16", "cannot differ"),
        ("--objective trie --depth 2 --group-prefix 3", "exceeds the depth"),
        ("--objective trie --depth 5000", "from 1 to 4096"),
        ("--objective trie --iters 5 --super-epochs 1", "give one of them"),
        ("--objective trie --subtree-dropout 1", "below 1"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, text, tmp_path, options, message):
    result = cli("train", "--data", text, "--out", tmp_path / "run", *options.split())
    assert result.code == 1
    assert message in result.err
    assert not (tmp_path / "run").exists()


def test_masked_prompts_are_refused(tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"prompt": row, "completion": row}) + "\n" for row in 5 * ROWS))
    with pytest.raises(UserError, match="cannot take --mask-prompt"):
        job.train(tmp_path / "run", data=[str(path)], objective="trie", mask_prompt=True)
    corpus = prepare_corpus(DataConfig([path], mask_prompt=False), load_tokenizer("byte"), 8)
    source, _ = make_source(
        TrieConfig("trie"), corpus.train, make_config("triple"), Recipe(seq_len=8), 0, None
    )
    assert source.steps_per_epoch > 1


def test_the_users_settings_beat_the_tries_recipe():
    config, recipe = resolve(TrieConfig("trie"), {"iters": None})
    assert (config.depth, config.super_epochs, config.warmup_super_epochs) == (32, 3, 1)
    assert (recipe["optimizer"], recipe["learning_rate"], recipe["seq_len"]) == ("rmsprop", 3e-3, 32)
    config, recipe = resolve(
        TrieConfig("trie"), {"iters": 9, "warmup": 0, "seq_len": 16, "optimizer": "adamw"}
    )
    assert (config.depth, config.super_epochs, config.warmup_super_epochs) == (16, None, None)
    assert (recipe["optimizer"], recipe["iters"]) == ("adamw", 9)
    assert resolve(TrieConfig(), {"iters": None}) == (TrieConfig(), {"iters": None})
