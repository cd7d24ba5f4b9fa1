"""The trie note's experiments, scored on held-out text at the trained context.

    python -m benchmarks.trie_experiments                 # a small text and model: 15 minutes of one core
    python -m benchmarks.trie_experiments --scale full    # the note's own text and shape, for a GPU
    python -m benchmarks.trie_experiments --target        # the best perplexity under 110,000 parameters

Each finished run is saved, and a second start skips it.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

import mlx_triple
from benchmarks.common import RESULTS, data_dir, publish_table, save_result
from mlx_triple.data.batches import WindowSource
from mlx_triple.data.stream import TokenStream
from mlx_triple.evaluation import evaluate
from mlx_triple.models.cost import count_parameters
from mlx_triple.training.batch import Batch
from mlx_triple.training.loop import Trainer
from mlx_triple.training.plan import make_source
from mlx_triple.training.recipe import Recipe
from mlx_triple.trie.config import TrieConfig, resolve

SEEDS = (0, 1, 2)
CONTEXT, SUPER_EPOCHS = 32, 3
CHUNKS, HELD_OUT_CHUNK = 10, 5576
TARGET_PERPLEXITY, TARGET_PARAMETERS = 3.97, 110_000


class Scale(NamedTuple):
    train_chunk: int | None  # characters taken from each tenth of the training text; None is all
    eval_stride: int  # every n-th held-out character is scored
    d_model: int
    heads: int


SCALES = {"quick": Scale(30, 500, 8, 2), "small": Scale(1600, 8, 16, 2), "full": Scale(None, 1, 64, 4)}


class Run(NamedTuple):
    """Window training takes the tokens of `passes` super-epochs, in the trie's number of steps if `recipe`
    has no batch size."""

    options: dict[str, Any]
    control: str = ""  # the run that this one differs from
    recipe: dict[str, Any] = {}  # noqa: RUF012
    model: dict[str, Any] = {}  # noqa: RUF012
    passes: int = SUPER_EPOCHS


def trie(control: str = "trie", **options: Any) -> Run:
    return Run({"objective": "trie", "entropy_weight": 1.0, **options}, control)


RMSPROP = {"optimizer": "rmsprop", "learning_rate": 3e-3, "schedule": "cosine"}
MUON = {"optimizer": "muon", "learning_rate": 6e-3, "beta2": 0.99, "schedule": "linear", "warmup": None}
TUNED = {**MUON, "batch_size": 64}

EXPERIMENTS = {
    "trie": trie(""),
    "windows, the trie's recipe": Run({}, "trie", RMSPROP),
    "windows, Muon": Run({}, "trie", TUNED),
    **{f"depth {depth}": trie(depth=depth) for depth in (8, 16, 48)},
    **{f"static routing, k={k}": trie(routing="static", routing_depth=k) for k in (7, 11, 20)},
    "per-leaf routing": trie(routing="per-leaf"),
    "soft routing, k=11": trie(routing="soft", routing_depth=11),
    **{f"buffer {buffer}": trie(decision_buffer=buffer) for buffer in (0, 5, 15)},
    "buffer 0, 10 super-epochs": trie(decision_buffer=0, super_epochs=10),
    "log mass": trie(mass_weight="log"),
    **{
        f"log joint mass, {form}": trie("log mass", mass_weight="log", joint_mass=form)
        for form in ("exact", "aggregate")
    },
    "subtree dropout 0.25, 4 super-epochs": trie(subtree_dropout=0.25, super_epochs=4),
    "groups by 2 tokens": trie(group_prefix=2),
    "windows, Muon, in as many steps": Run({}, "groups by 2 tokens", {**MUON, "batch_size": 20}),
    "windows, Muon, static routing, k=11": Run(
        {"routing": "static", "routing_depth": 11}, "windows, Muon", TUNED
    ),
}

LONG = {**MUON, "batch_size": 512}
CANDIDATES = {
    "transformer-modern, windows": Run({}, recipe=LONG, passes=10),
    "transformer-modern, 4 layers, windows": Run(
        {}, recipe=LONG, model={"d_model": 48, "heads": 4, "layers": 4, "ffn_ratio": 2.5}, passes=10
    ),
    "triple, windows": Run(
        {}, recipe=LONG, model={"arch": "triple", "d_model": 56, "key_dim": 32}, passes=10
    ),
    "transformer-modern, trie in groups by 3 tokens": trie("", group_prefix=3, mass_weight="linear")._replace(
        recipe={"optimizer": "adamw", "learning_rate": 1e-3}
    ),
}


class Text(NamedTuple):
    train: TokenStream
    held_out: np.ndarray  # (chunks, characters)
    vocab_size: int


def load_text(scale: Scale) -> Text:
    """Tiny Shakespeare's characters, with the end of each tenth held out."""
    characters = np.fromfile(data_dir() / "tinyshakespeare" / "input.txt", np.uint8)
    alphabet, codes = np.unique(characters, return_inverse=True)
    edges = np.arange(CHUNKS + 1) * len(codes) // CHUNKS
    stops = edges[1:] - HELD_OUT_CHUNK
    spans = np.stack([edges[:-1], edges[:-1] + scale.train_chunk if scale.train_chunk else stops], axis=1)
    held_out = codes[stops[:, None] + np.arange(HELD_OUT_CHUNK)].astype(np.int32)
    return Text(TokenStream(codes.astype(np.int32), spans), held_out, len(alphabet))


def held_out_batches(text: Text, context: int, first: int, stride: int) -> list[Batch]:
    """The characters from index `first` of each chunk, each behind a whole context of its own."""
    targets = np.arange(first, HELD_OUT_CHUNK, stride)
    windows = text.held_out[:, targets[:, None] + np.arange(-context, 1)].reshape(-1, context + 1)
    return [
        Batch(
            rows[:, :-1],
            rows[:, -1:],
            np.ones((len(rows), 1), np.float32),
            np.full((len(rows), 1), context - 1),
        )
        for rows in np.array_split(windows, math.ceil(len(windows) / 256))
    ]


def window_recipe(run: Run, text: Text) -> dict[str, Any]:
    windows = run.passes * len(text.train)
    if "batch_size" in run.recipe:
        return {**run.recipe, "seq_len": CONTEXT, "iters": max(1, windows // run.recipe["batch_size"])}
    groups = len(np.unique(np.concatenate(text.train.segments())))
    iters = run.passes * groups
    return {
        **run.recipe,
        "seq_len": CONTEXT,
        "iters": iters,
        "warmup": groups,
        "batch_size": windows // iters,
    }


def train_and_score(run: Run, scale: Scale, text: Text, seed: int, first_target: int) -> dict[str, Any]:
    started = time.process_time()
    config = TrieConfig(**run.options)
    config, settings = resolve(config, run.recipe if config.objective == "trie" else window_recipe(run, text))
    recipe = Recipe(**{"weight_decay": 0.05, **settings})
    mx.random.seed(seed)
    shape = {"arch": "transformer-modern", "layers": 2, "d_model": scale.d_model, "heads": scale.heads}
    model = mlx_triple.build_model(**{**shape, **run.model}, vocab_size=text.vocab_size)
    windows = WindowSource(text.train, recipe.batch_size, recipe.seq_len, seed)
    source, recipe = make_source(config, text.train, model.config, recipe, seed, windows)
    tokens = sum(step.tokens for step in Trainer(model, recipe, source, seed=seed).run())
    return {
        "loss": evaluate(model, held_out_batches(text, recipe.seq_len, first_target, scale.eval_stride)).loss,
        "steps": recipe.iters,
        "tokens": tokens,
        "parameters": count_parameters(model),
        "cpu_seconds": round(time.process_time() - started, 1),
    }


def run_all(name: str, runs: dict[str, Run], scale: Scale, folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Each run's results by seed, computing those that `folder` lacks or holds for other settings."""
    text, path = load_text(scale), folder / f"{name}.json"
    first_target = max(run.options.get("depth", CONTEXT) for run in runs.values())
    saved = json.loads(path.read_text())["runs"] if path.exists() else {}
    results = {}
    for label, run in runs.items():
        settings = {**scale._asdict(), **run._asdict()}
        same = saved.get(label, {}).get("settings") == settings
        results[label] = saved[label] if same else {"settings": settings, "seeds": []}
    for index, seed in enumerate(SEEDS):
        for label, run in runs.items():
            if len(results[label]["seeds"]) == index:
                result = train_and_score(run, scale, text, seed, first_target)
                results[label]["seeds"].append({"seed": seed, **result})
                print(
                    f"seed {seed}, {label}: {math.exp(result['loss']):.3f}, {result['cpu_seconds']} s",
                    flush=True,
                )
                save_result(name, {"train_characters": len(text.train), "runs": results}, folder)
    return {label: result["seeds"] for label, result in results.items()}


def perplexities(seeds: list[dict[str, Any]]) -> np.ndarray:
    return np.exp([seed["loss"] for seed in seeds])


def table_row(label: str, control: str, results: dict[str, list[dict[str, Any]]]) -> list[str]:
    seeds, found = results[label], perplexities(results[label])
    change = ""
    if control:
        changes = found / perplexities(results[control]) - 1
        change = f"{changes.mean():+.1%} ({changes.min():+.1%} to {changes.max():+.1%})"
    steps, tokens = (statistics.mean(seed[name] for seed in seeds) for name in ("steps", "tokens"))
    return [
        label,
        f"{steps:,.0f}",
        f"{tokens / 1e6:.2f}",
        f"{found.mean():.2f} ± {found.std(ddof=1):.2f}",
        control,
        change,
    ]


def report_target(results: dict[str, list[dict[str, Any]]]) -> None:
    for label, seeds in results.items():
        mean, parameters = perplexities(seeds).mean(), seeds[0]["parameters"]
        verdict = "met" if mean < TARGET_PERPLEXITY and parameters <= TARGET_PARAMETERS else "missed"
        print(f"{label}: perplexity {mean:.3f} with {parameters:,} parameters; {TARGET_PERPLEXITY} {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["small", "full"], default="small")
    parser.add_argument("--target", action="store_true", help="try to beat the note's best, at full scale")
    parser.add_argument("--quick", action="store_true", help="check that it runs, and keep nothing")
    args = parser.parse_args()
    scale = "quick" if args.quick else "full" if args.target else args.scale
    name, runs = ("trie_target", CANDIDATES) if args.target else (f"trie_experiments_{scale}", EXPERIMENTS)
    with tempfile.TemporaryDirectory() as scratch:
        results = run_all(name, runs, SCALES[scale], Path(scratch) if args.quick else RESULTS)
    rows = [table_row(label, run.control, results) for label, run in runs.items()]
    if args.target:
        report_target(results)
    elif scale == "small":
        columns = [
            "Run",
            "Steps",
            "Tokens (millions)",
            "Perplexity",
            "Compared with",
            "Change (range over seeds)",
        ]
        publish_table("trie.md", "trie-experiments", columns, rows)
    else:
        print("\n".join(" | ".join(row) for row in rows))


if __name__ == "__main__":
    main()
