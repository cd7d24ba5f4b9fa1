"""Recall: every seed of the paper's task, MQAR past its trained length, needle tasks, and the ablation.

python -m benchmarks.recall
"""

from dataclasses import replace
from typing import Any

from mlx_triple.measuring import recall

from .ledger import NOT_RUN, Ledger, Result, Table, cell, parser, run_tables

SEEDS = (7, 19, 29)
# Other lengths and numbers of pairs at which a task is scored.
BEYOND = {
    "paper": [],
    "mqar": [(1024, 256), (4096, 64)],
    "needle": [(512, 1)],
    "multikey-needle": [(512, 4)],
    "variable-tracking": [(512, 2)],
}
PAPERS = {"arch": "gated-hybrid", "state_dim": 8}
ABLATIONS: dict[str, dict[str, Any]] = {
    "`gated-hybrid`, the paper's lookup": PAPERS,
    "with a learned temperature": {**PAPERS, "learned_temperature": True},
    "with Wq starting equal to Wk": {**PAPERS, "matched_start": True},
    "with both": {**PAPERS, "learned_temperature": True, "matched_start": True},
    "`triple`": {"arch": "triple"},
    "without its lookup": {"arch": "triple", "phrase_lookup": False},
}


def trial(task: str, arch: str, seed: int, iters: int, beyond: bool = False, **overrides: Any) -> Result:
    config = recall.RecallConfig(task, iters)
    trainer = recall.start(config, config.model_config(arch, None, overrides), seed)
    list(trainer.run())
    result = {"accuracy": recall.accuracy(trainer.model, config, seed)}
    for length, pairs in BEYOND[task] if beyond else []:
        longer = replace(config, eval_seq_len=length, eval_pairs=pairs, eval_samples=2**16 // length)
        result[f"at {length}"] = recall.accuracy(trainer.model, longer, seed)
    return result


def seeds(ledger: Ledger) -> Table:
    rows = []
    for width in (64, 80, 96):
        runs = [
            ledger.get(trial, task="paper", arch="triple", seed=s, iters=25, d_model=width) for s in range(10)
        ]
        found = [run["accuracy"] for run in runs if run]
        figures = [f"{min(found):.2%}", f"{sum(found) / len(found):.2%}"] if found else [NOT_RUN] * 2
        rows.append([width, len(found), *figures])
    return ["Width", "Seeds", "Worst seed", "Mean"], list(rows)


def mqar(ledger: Ledger) -> Table:
    rows = []
    for arch, chosen in (("triple", SEEDS), ("transformer-modern", SEEDS[:1])):
        runs = [
            ledger.get(trial, task="mqar", arch=arch, seed=seed, iters=100, beyond=True) for seed in chosen
        ]
        rows.append(
            [f"`{arch}`", *(cell(runs, field, ".1%") for field in ("accuracy", "at 1024", "at 4096"))]
        )
    return [
        "Model",
        "Length 256, 64 pairs, as trained",
        "1,024, with 256 pairs",
        "4,096, with 64 pairs",
    ], list(rows)


def needles(ledger: Ledger) -> Table:
    rows = []
    for task in ("needle", "multikey-needle", "variable-tracking"):
        runs = [
            ledger.get(trial, task=task, arch=arch, seed=7, iters=200, beyond=True)
            for arch in ("triple", "transformer-modern")
        ]
        rows.append(
            [f"`{task}`", *(cell([run], field, ".1%") for run in runs for field in ("accuracy", "at 512"))]
        )
    return ["Task", "`triple` at length 128", "at 512", "`transformer-modern` at 128", "at 512"], list(rows)


def ablation(ledger: Ledger) -> Table:
    rows = []
    for label, model in ABLATIONS.items():
        runs = [ledger.get(trial, task="paper", seed=seed, iters=100, **model) for seed in SEEDS]
        rows.append([label, cell(runs, "accuracy", ".0%")])
    return ["Model", "Recall on the paper's task, after 100 steps"], list(rows)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (seeds, mqar, needles, ablation)}
    run_tables("recall", "recall.md", tables, parser(__doc__).parse_args())
