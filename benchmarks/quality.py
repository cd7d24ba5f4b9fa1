"""`triple` against `transformer-modern` at equal parameters and tokens, and the tuning of both.

python -m benchmarks.quality
"""

from typing import Any

import mlx.core as mx

from mlx_triple.data.batches import WindowSource, eval_batches
from mlx_triple.data.stream import TokenStream
from mlx_triple.evaluation import evaluate
from mlx_triple.evaluation_text import evaluate_text
from mlx_triple.models.build import make_model
from mlx_triple.models.config import make_config
from mlx_triple.models.cost import count_parameters, match_parameters
from mlx_triple.models.triple import LanguageModel
from mlx_triple.training.loop import Trainer
from mlx_triple.training.recipe import Recipe, make_recipe

from . import corpora
from .ledger import Ledger, Result, Table, cell, parser, run_tables
from .speed.models import BASELINE

SEEDS = (0, 1, 2)
# This compares the layers, so `triple` goes without the phrase lookup, which suits either model.
TOKEN_LOOKUP: dict[str, Any] = {"phrase_lookup": False, "query": "token"}
MODELS: dict[str, dict[str, Any]] = {
    "`triple`": {"arch": "triple"},
    f"`{BASELINE}`": {"arch": BASELINE},
    "the same with `triple`'s convolution": {"arch": BASELINE, "layer_conv": 3},
}
CORPORA = {
    "tuning": lambda: corpora.shakespeare(tuning=True),
    "shakespeare": corpora.shakespeare,
    "wikitext": corpora.wikitext,
    "minimind": lambda: corpora.minimind(pack=True),
}
# WikiText's validation text is over 1 MB, so this many batches are spread over it. The others fit whole.
SCORED_BATCHES, SCORED_ROWS = 64, 32
CONTEXTS = (256, 1024, 4096, 16384)

# Both models get each trial that applies to them, on the tuning split.
RATES = [(2e-3, 0.8), (3.5e-3, 0.5), (6e-3, 0.2), (1e-2, 0.1)]
SHORT_RUN = {"iters": 500, "learning_rate": 6e-3, "weight_decay": 0.2}
SIX_LAYERS = {"triple": {"layers": 6, "ffn_ratio": 1.7}, BASELINE: {"layers": 6}}
SHARED_TRIALS: dict[str, dict[str, Any]] = {
    "as shipped": {},
    "AdamW at 2e-3": {"optimizer": "adamw", "learning_rate": 2e-3},
    "momentum 0.95": {"beta1": 0.95},
    "cosine decay": {"schedule": "cosine"},
}
OWN_TRIALS: dict[str, dict[str, dict[str, Any]]] = {
    "2 heads": {"triple": {"heads": 2, "state_dim": 32}, BASELINE: {"heads": 2}},
    "8 heads": {"triple": {"heads": 8, "state_dim": 8}, BASELINE: {"heads": 8}},
    "the depthwise convolution off, or on": {"triple": {"layer_conv": 0}, BASELINE: {"layer_conv": 3}},
    "the paper's convolution instead": {
        "triple": {"layer_conv": 0, "conv": True, "ffn_ratio": 2.6},
        BASELINE: {"conv": True},
    },
    "gates that start at one half": {"triple": {"spread_gates": False}},
    "state size 32": {"triple": {"state_dim": 32, "ffn_ratio": 2.2}},
    "retrieval keys of width 16": {"triple": {"key_dim": 16}},
    "no retrieval": {"triple": {"query": "none", "ffn_ratio": 3.2}},
}


def _train(corpus: str, arch: str, seed: int, settings: dict[str, Any]) -> tuple[LanguageModel, Recipe]:
    """Size `small`. The baseline gets the FFN width that gives it as many parameters as `triple`."""
    split = CORPORA[corpus]()
    shape = {name: value for name, value in settings.items() if not hasattr(Recipe, name)}
    recipe = make_recipe(arch, "small", **{name: settings[name] for name in settings.keys() - shape.keys()})
    shape |= {name: value for name, value in TOKEN_LOOKUP.items() if arch == "triple" and name not in shape}
    config = make_config(arch, "small", vocab_size=split.vocab_size, **shape)
    if arch == BASELINE:
        config = match_parameters(
            [config, make_config("triple", "small", vocab_size=split.vocab_size, **TOKEN_LOOKUP)]
        )[0]
    mx.random.seed(seed)
    model = make_model(config)
    windows = WindowSource(split.train, recipe.batch_size, recipe.seq_len, seed)
    list(Trainer(model, recipe, windows, seed=seed).run())
    return model, recipe


def lm(corpus: str, arch: str, seed: int, **settings: Any) -> Result:
    model, recipe = _train(corpus, arch, seed, settings)
    batches = eval_batches(CORPORA[corpus]().val, SCORED_ROWS, recipe.seq_len, SCORED_BATCHES)
    return {"loss": evaluate(model, batches).loss, "parameters": count_parameters(model)}


def long_context(arch: str, iters: int) -> Result:
    """The loss on one text in windows of each length, after training on the shortest."""
    model, _ = _train("shakespeare", arch, 0, {"iters": iters, "seq_len": CONTEXTS[0], "batch_size": 3})
    text = TokenStream.from_tokens(
        corpora.shakespeare().val.read(0, 2 * CONTEXTS[-1] + 1)[0], corpora.BYTES.byte_lengths
    )
    return {str(length): evaluate_text(model, text, length).metrics.loss for length in CONTEXTS}


def _losses(ledger: Ledger, corpus: str, seeds: tuple[int, ...], **settings: Any) -> str:
    return cell((ledger.get(lm, corpus=corpus, seed=seed, **settings) for seed in seeds), "loss", ".3f")


def rates(ledger: Ledger) -> Table:
    rows = [
        [f"rate {rate:g}, decay {decay:g}"]
        + [
            _losses(ledger, "tuning", (0,), arch=arch, learning_rate=rate, weight_decay=decay)
            for arch in SIX_LAYERS
        ]
        for rate, decay in RATES
    ]
    rate, decay = RATES[1]
    deeper = [
        _losses(ledger, "tuning", (0,), arch=arch, learning_rate=rate, weight_decay=decay, **shape)
        for arch, shape in SIX_LAYERS.items()
    ]
    return ["2,000 steps", "`triple`", f"`{BASELINE}`"], [
        *rows,
        [f"6 layers, rate {rate:g}, decay {decay:g}", *deeper],
    ]


def trials(ledger: Ledger) -> Table:
    changes = {
        label: dict.fromkeys(SIX_LAYERS, change) for label, change in SHARED_TRIALS.items()
    } | OWN_TRIALS
    return ["500 steps", "`triple`", f"`{BASELINE}`"], [
        [label]
        + [
            _losses(ledger, "tuning", (0,), arch=arch, **SHORT_RUN | by_arch[arch]) if arch in by_arch else ""
            for arch in SIX_LAYERS
        ]
        for label, by_arch in changes.items()
    ]


def _comparison(ledger: Ledger, corpus: str, seeds: tuple[int, ...], **settings: Any) -> list[str]:
    """A cell for each of `MODELS`. The last, which is no target, gets one seed."""
    each = (seeds, seeds, seeds[:1])
    return [
        _losses(ledger, corpus, own, **model, **settings)
        for model, own in zip(MODELS.values(), each, strict=True)
    ]


def results(ledger: Ledger) -> Table:
    return ["Nats a token", *MODELS], [
        ["Tiny Shakespeare, 2,000 steps", *_comparison(ledger, "shakespeare", SEEDS)],
        ["Tiny Shakespeare, 500 steps", *_comparison(ledger, "shakespeare", SEEDS, iters=500)],
        ["WikiText-2 bytes, 2,000 steps", *_comparison(ledger, "wikitext", SEEDS[:1])],
        ["MiniMind tokens, 500 steps", *_comparison(ledger, "minimind", SEEDS[:1], iters=500)],
    ]


def context(ledger: Ledger) -> Table:
    runs = {arch: ledger.get(long_context, arch=arch, iters=1000) for arch in ("triple", BASELINE)}
    return ["Scored in windows of", *(f"{length:,}" for length in CONTEXTS)], [
        [f"`{arch}`", *(cell([run], str(length), ".3f") for length in CONTEXTS)] for arch, run in runs.items()
    ]


if __name__ == "__main__":
    tables = {table.__name__: table for table in (results, context, rates, trials)}
    run_tables("quality", "quality.md", tables, parser(__doc__).parse_args())
