"""What the phrase lookup gains from context, against the same models without it and against compressors.

python -m benchmarks.lookup
"""

import math
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_triple.data.batches import Batch, WindowSource, eval_batches
from mlx_triple.data.histories import WithHistories
from mlx_triple.data.stream import TokenStream
from mlx_triple.evaluation import evaluate, score
from mlx_triple.evaluation_text import evaluate_text, evaluate_with_context
from mlx_triple.generation import complete
from mlx_triple.models.build import make_model
from mlx_triple.models.config import make_config
from mlx_triple.models.cost import count_parameters, match_parameters
from mlx_triple.models.triple import LanguageModel
from mlx_triple.ops import PhraseIndex
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import make_recipe

from . import corpora
from .ledger import Ledger, Result, Table, cell, parser, run_tables

CORPORA = {
    "tuning": lambda: corpora.shakespeare(tuning=True),
    "shakespeare": corpora.shakespeare,
    "wikitext": lambda: corpora.raw("wikitext-2-raw", "wiki.test.raw", "wiki.valid.raw"),
    "python": lambda: corpora.raw("python", "train.txt", "valid.txt"),
    "minimind": lambda: corpora.minimind(pack=True),
}
TITLES = {"shakespeare": "Tiny Shakespeare", "wikitext": "WikiText-2", "python": "Python source"}
MODELS: dict[str, dict[str, Any]] = {
    "triple": {"arch": "triple"},
    "token-lookup": {"arch": "triple", "phrase_lookup": False, "query": "token"},
    "gated-delta": {"arch": "gated-delta"},
    "transformer": {"arch": "transformer-modern"},
    "transformer-lookup": {"arch": "transformer-modern", "phrase_lookup": True},
}
WINDOW, ROWS, WINDOW_BATCHES = 64, 32, 64
DISTANCES = (1000, 60_000)
TRIALS, PASSAGE, SAMPLES, SAMPLE_BYTES = 100, 200, 8, 1000
WEIGHTS = Path("runs/benchmarks/lookup")  # so that the probes need no second training


def _trained(corpus: str, model: str, seed: int) -> LanguageModel:
    """Size `small`, with the parameters of `triple`. MiniMind's stand-in is small, and gets 500 steps."""
    split = CORPORA[corpus]()
    configs = [make_config(size="small", vocab_size=split.vocab_size, **MODELS[m]) for m in ("triple", model)]
    config = configs[1] if configs[1].arch == "triple" else match_parameters(configs)[1]
    mx.random.seed(seed)
    network, saved = make_model(config), WEIGHTS / f"{corpus}-{model}-{seed}.safetensors"
    if saved.exists():
        network.load_weights(str(saved))
    else:
        recipe = make_recipe(config.arch, "small", iters=500 if corpus == "minimind" else None)
        source: Any = WindowSource(split.train, recipe.batch_size, recipe.seq_len, seed)
        if config.phrase_lookup:
            source = WithHistories(source, split.train, config.history, seed)
        list(Trainer(network, recipe, source, seed=seed).run())
        WEIGHTS.mkdir(parents=True, exist_ok=True)
        network.save_weights(str(saved))
    network.eval()
    return network


def _ids(stream: TokenStream) -> np.ndarray:
    return stream.read(0, len(stream))[0]


def text(corpus: str, model: str, seed: int) -> Result:
    split, network = CORPORA[corpus](), _trained(corpus, model, seed)
    windows = evaluate(network, eval_batches(split.val, ROWS, WINDOW, WINDOW_BATCHES)).loss
    stream = evaluate_with_context(network, split.val, WINDOW).loss
    result = {"parameters": count_parameters(network), "windows": windows, "stream": stream}
    if network.config.phrase_lookup:
        result["context"] = evaluate_with_context(
            network, split.val, WINDOW, context=PhraseIndex(_ids(split.train))
        ).loss
    return result


def _again(
    model: LanguageModel, filler: np.ndarray, first: np.ndarray, distance: int
) -> tuple[np.ndarray, ...]:
    """The losses and hits on `first` when it comes again, `distance` tokens after it began.

    The lookup reads the whole text. The layers read its last 256 tokens, as their state forgets the rest.
    """
    ids = np.concatenate([first, filler[len(first) - distance :], first])[None].astype(np.int32)
    cache, start = model.make_cache(), ids.shape[1] - len(first) - 256
    model.search(mx.array(ids[:, :start]), cache)
    batch = Batch(ids[:, start:-1], ids[:, start + 1 :], np.ones((1, ids.shape[1] - start - 1), np.float32))
    return tuple(part[0, -len(first) :] for part in score(model, batch, cache))


def probes(corpus: str, seed: int) -> Result:
    """Passages and planted codes within held-out text, random letters, and how samples repeat themselves."""
    model, held_out = _trained(corpus, "triple", seed), _ids(CORPORA[corpus]().val)
    random, result = np.random.default_rng(seed), {}
    for distance in DISTANCES:
        passages, codes = [], []
        for trial in range(TRIALS):
            # A short text is read round again, which gives the lookup more to confuse the code with.
            turned = np.roll(held_out, -random.integers(len(held_out)))
            passage, filler = turned[:PASSAGE], np.resize(turned[PASSAGE:], distance)
            code = np.array([ord(" "), *random.integers(ord("a"), ord("z") + 1, 12), ord(" ")])
            codes.append(_again(model, filler, code, distance)[1][7:13].all())
            if trial < TRIALS // 4:
                passages.append(_again(model, filler, passage, distance)[0][16:].mean())
        result |= {f"passage {distance}": float(np.mean(passages)), f"code {distance}": float(np.mean(codes))}
    letters = TokenStream.from_tokens(random.integers(ord("a"), ord("z") + 1, 20_000))
    result["letters"] = evaluate_text(model, letters, None).metrics.loss / math.log(2)
    drawn = complete(
        model, corpora.BYTES, "\n", num_samples=SAMPLES, max_tokens=SAMPLE_BYTES, ignore_eos=True, seed=seed
    )
    real = held_out[: SAMPLES * SAMPLE_BYTES].reshape(SAMPLES, -1).tolist()
    return result | {"samples": _repeats([s.tokens for s in drawn.samples]), "real": _repeats(real)}


def _repeats(texts: list[list[int]]) -> float:
    """The mean share of a text's 16-grams that stood earlier in it."""
    grams = [[tuple(ids[at : at + 16]) for at in range(len(ids) - 15)] for ids in texts]
    return float(np.mean([1 - len(set(own)) / len(own) for own in grams]))


def compressor(corpus: str, name: str) -> Result:
    """Nats a byte of the held-out text: the archive of both texts, less that of the training text alone.

    zpaq doubles its tables when the input nears a power of two. Where the held-out text carries it over such
    a step, the training text shrinks too, and the difference credits that to the held-out text.
    `same_tables` puts zeros, which cost next to nothing, before both inputs to rule that out.
    """
    split = CORPORA[corpus]()
    train, held_out = (_ids(part).astype(np.uint8).tobytes() for part in split[:2])
    command = {"zpaq": "zpaq a a.zpaq text -m5", "ppmd": "7z a -m0=PPMd:mem=256m:o=8 a.7z text"}[name].split()

    def size(data: bytes) -> int:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text").write_bytes(data)
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return next(Path(folder).glob("a.*")).stat().st_size

    def nats(before: bytes) -> float:
        return (size(before + train + held_out) - size(before + train)) * math.log(256) / len(held_out)

    if name != "zpaq":
        return {"nats": nats(b"")}
    step = 1 << (len(train) + len(held_out) + 4095).bit_length() - 1
    missing = max(0, step - len(train))
    return {"nats": nats(b""), "same_tables": nats(bytes(missing)), "zeros": missing}


def _runs(ledger: Ledger, corpus: str, model: str) -> list[Result | None]:
    if model == "gated-delta" and corpus != "shakespeare":  # MLX's loop over tokens is slow on a CPU
        return []
    seeds = (0, 1, 2) if (corpus, model) == ("shakespeare", "triple") else (0,)
    return [ledger.get(text, corpus=corpus, model=model, seed=seed) for seed in seeds]


_ROWS = [
    ("`triple`, windows of 64", "triple", "windows"),
    ("`triple`, one stream", "triple", "stream"),
    ("**`triple`, with the training text as context**", "triple", "context"),
    ("`triple` with the token lookup instead, windows of 64", "token-lookup", "windows"),
    ("the same, one stream", "token-lookup", "stream"),
    ("`transformer-modern`, windows of 64", "transformer", "windows"),
    ("the same, one stream", "transformer", "stream"),
    ("`transformer-modern` with the phrase lookup, windows of 64", "transformer-lookup", "windows"),
    ("the same, one stream", "transformer-lookup", "stream"),
    ("the same, with the training text as context", "transformer-lookup", "context"),
    ("`gated-delta`, which has the phrase lookup, windows of 64", "gated-delta", "windows"),
    ("the same, one stream", "gated-delta", "stream"),
    ("the same, with the training text as context", "gated-delta", "context"),
]


def losses(ledger: Ledger) -> Table:
    rows: list[Any] = [
        [title, *(cell(_runs(ledger, corpus, model), field, ".3f") for corpus in TITLES)]
        for title, model, field in _ROWS
    ]
    for title, name, field in (
        ("`zpaq -m5`, with equal hash tables", "zpaq", "same_tables"),
        ("`zpaq -m5`, as it is", "zpaq", "nats"),
        ("PPMd, order 8", "ppmd", "nats"),
    ):
        rows.append(
            [title, *(cell([ledger.get(compressor, corpus=c, name=name)], field, ".3f") for c in TITLES)]
        )
    return ["Nats a byte", *TITLES.values()], rows


def tokens(ledger: Ledger) -> Table:
    rows = [
        [title, cell(_runs(ledger, "minimind", model), field, ".3f")] for title, model, field in _ROWS[:5]
    ]
    return ["Nats a token", "Chinese Wikipedia"], list(rows)


def copying(ledger: Ledger) -> Table:
    fields = [(f"Nats a byte of a passage, {d:,} bytes later", f"passage {d}", ".3f") for d in DISTANCES]
    fields += [(f"Codes completed, {d:,} bytes later", f"code {d}", ".0%") for d in DISTANCES]
    fields += [
        ("Bits a byte of random letters (entropy 4.70)", "letters", ".2f"),
        ("16-grams that repeat within a sample", "samples", ".1%"),
        ("the same in held-out text", "real", ".1%"),
    ]
    runs = [ledger.get(probes, corpus=corpus, seed=0) for corpus in TITLES]
    rows = [[title, *(cell([run], field, form) for run in runs)] for title, field, form in fields]
    return ["Trained on", *TITLES.values()], list(rows)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (losses, copying, tokens)}
    run_tables("lookup", "lookup.md", tables, parser(__doc__).parse_args())
