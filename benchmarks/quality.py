"""The mixers against each other at equal parameters and tokens, and their tuning, all through `compare`.

python -m benchmarks.quality
"""

import dataclasses
import re
from pathlib import Path
from typing import Any

import mlx_triple
from mlx_triple.data.stream import TokenStream
from mlx_triple.evaluation_text import evaluate_text
from mlx_triple.measuring.compare import compare

from . import corpora
from .common import data_dir
from .ledger import NOT_RUN, Ledger, Result, Table, cell, parser, run_tables

RUNS = Path("runs/benchmarks/quality")
TRIPLE, DELTA, BASELINE = ARCHS = ("triple", "gated-delta", "transformer-modern")
# Beside `triple`, `compare` gives the baseline this FFN. Alone, it would have no size to match.
BASELINE_ALONE = {"archs": (BASELINE,), "ffn_ratio": 2.5}
CONTEXTS = (256, 1024, 4096, 16384)

RESULTS: dict[str, dict[str, Any]] = {
    "Tiny Shakespeare, 2,000 steps": {"corpus": "shakespeare", "iters": 2000, "seeds": (0, 1, 2)},
    "WikiText-2 bytes, 2,000 steps": {"corpus": "wikitext", "iters": 2000},
    "MiniMind tokens, 500 steps": {"corpus": "minimind", "iters": 500},
}
RATES = (2e-3, 3.5e-3, 6e-3, 1e-2, 1.6e-2)
BASELINE_RATE = 1e-2  # its best in `rates`, and above its recipe's
SHORT_RUN = {"corpus": "tuning", "iters": 500, "learning_rate": 6e-3, "weight_decay": 0.2}
# An `ffn_ratio` keeps `triple` at its number of parameters, and `compare` fits the baseline's to it.
TRIALS: dict[str, dict[str, Any]] = {
    "Nothing": {},
    "AdamW at 0.002, in place of Muon": {"optimizer": "adamw", "learning_rate": 2e-3},
    "Momentum 0.95, in place of 0.85": {"beta1": 0.95},
    "Cosine decay, in place of linear": {"schedule": "cosine"},
    "2 heads of state size 32, in place of 4 of 16": {"heads": 2, "state_dim": 32},
    "8 heads of state size 8": {"heads": 8, "state_dim": 8},
    "No convolution": {"archs": (TRIPLE,), "layer_conv": 0},
    "The paper's convolution": {"layer_conv": 0, "conv": True, "ffn_ratio": 2.6},
    "Gates that start at one half": {"archs": (TRIPLE,), "spread_gates": False},
    "State size 32, in place of 16": {"archs": (TRIPLE,), "state_dim": 32, "ffn_ratio": 2.2},
}


def _data(corpus: str) -> dict[str, Any]:
    if corpus == "minimind":
        return {"data": data_dir() / "chinese", "tokenizer": str(data_dir() / "minimind")}
    if corpus == "wikitext":
        train, val = (data_dir() / "wikitext-2-raw" / f"wiki.{name}.raw" for name in ("test", "valid"))
        return {"data": train, "val_data": val, "final_val_batches": 170}  # of 12 × 64 bytes
    files = {name: RUNS / f"{corpus}-{name}.txt" for name in ("data", "val_data")}
    RUNS.mkdir(parents=True, exist_ok=True)
    for file, ids in zip(files.values(), corpora.shakespeare_bytes(corpus == "tuning"), strict=True):
        if not file.exists():
            ids.tofile(file)
    return files


def comparison(corpus: str, seeds: tuple[int, ...] = (0,), **settings: Any) -> Result:
    """`compare`'s rows, by architecture. The phrase lookup suits any mixer, so all go without it."""
    name = "-".join(re.findall(r"[\w.-]+", f"{corpus} {sorted(settings.items())}"))
    rows = compare(RUNS / name, seeds=seeds, size="small", phrase_lookup=False, **_data(corpus), **settings)
    return {row.arch: dataclasses.asdict(row) for row in rows}


def long_context(iters: int) -> Result:
    """The loss on one text in windows of each length, after training on the shortest."""
    rows = comparison("shakespeare", iters=iters, seq_len=CONTEXTS[0], batch_size=3)
    text = TokenStream.from_tokens(corpora.shakespeare_bytes()[1][: 2 * CONTEXTS[-1] + 1])
    models = {arch: mlx_triple.load(row["runs"][0])[0] for arch, row in rows.items()}
    return {
        f"{arch} {length}": evaluate_text(model, text, length).metrics.loss
        for arch, model in models.items()
        for length in CONTEXTS
    }


def _loss(rows: Result | None, arch: str) -> str:
    if rows is None:
        return NOT_RUN
    if arch not in rows:
        return ""
    mean, deviation = rows[arch]["val_loss"], rows[arch]["val_loss_sd"]
    return f"{mean:.3f}" if deviation is None else f"{mean:.3f} ± {deviation:.3f}"


def results(ledger: Ledger) -> Table:
    table = []
    for title, settings in RESULTS.items():
        recurrent = ledger.get(comparison, archs=(TRIPLE, DELTA), **settings)
        baseline = ledger.get(comparison, learning_rate=BASELINE_RATE, **BASELINE_ALONE, **settings)
        convolved = ledger.get(comparison, layer_conv=3, **BASELINE_ALONE, **settings)
        cells = [(recurrent, TRIPLE), (recurrent, DELTA), (baseline, BASELINE), (convolved, BASELINE)]
        table.append([title, *(_loss(rows, arch) for rows, arch in cells)])
    columns = [*(f"`{arch}`" for arch in ARCHS), f"`{BASELINE}` with `triple`'s convolution"]
    return ["Nats a token", *columns], list(table)


def context(ledger: Ledger) -> Table:
    losses = [ledger.get(long_context, iters=1000)]
    return ["Nats a byte, in windows of", *(f"{length:,}" for length in CONTEXTS)], [
        [f"`{arch}`", *(cell(losses, f"{arch} {length}", ".3f") for length in CONTEXTS)]
        for arch in (TRIPLE, BASELINE)
    ]


def rates(ledger: Ledger) -> Table:
    """Each architecture at its recipe's rate, and on either side of it."""
    table = []
    for arch in ARCHS:
        alone = BASELINE_ALONE if arch == BASELINE else {"archs": (arch,)}
        tried = RATES[1:] if arch == BASELINE else RATES[:3]
        rows = ledger.get(comparison, corpus="tuning", iters=2000, learning_rates=tried, **alone)
        losses = (cell([rows and rows[arch]["sweep"]], str(r), ".3f") if r in tried else "" for r in RATES)
        table.append([f"`{arch}`", *losses])
    return ["Nats a byte, at a learning rate of", *(f"{rate:g}" for rate in RATES)], list(table)


def trials(ledger: Ledger) -> Table:
    runs = {label: ledger.get(comparison, **SHORT_RUN | change) for label, change in TRIALS.items()}
    return ["Changed", f"`{TRIPLE}`", f"`{BASELINE}`"], [
        [label, _loss(rows, TRIPLE), _loss(rows, BASELINE)] for label, rows in runs.items()
    ]


if __name__ == "__main__":
    tables = {table.__name__: table for table in (results, context, rates, trials)}
    run_tables("quality", "quality.md", tables, parser(__doc__).parse_args())
