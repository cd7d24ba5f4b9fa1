"""Train several models over several seeds, at equal parameters and on the same batches."""

import dataclasses
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import runs
from ..data.tokenizer import load_tokenizer
from ..errors import UserError
from ..models.cost import are_equal, match_parameters, parameters_of
from ..support import storage
from ..support.plots import line_plot
from ..training import job
from ..training.config_file import read_config_file
from ..training.events import Observer, Summary
from ..training.folder import SETTINGS, check_writable
from ..training.loop import DivergenceError
from ..training.metrics import read_metrics
from ..training.plan import check_fit
from ..training.settings import FREE_ON_RESUME, SECTION_OF, check_names, flag, merge, new_settings

PLAN, RESULTS, PLOT = "comparison.json", "results.json", "comparison.png"
BATCHES = ("iters", "batch_size", "seq_len")
POINTS = 10  # validations in a curve

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What was asked for. It is saved, so that a comparison can be continued."""

    archs: Sequence[str] = ("triple", "transformer-modern")
    seeds: Sequence[int] = (0, 1, 2)
    learning_rates: Sequence[float] = ()
    vary: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    match: bool = True
    shared: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the settings of `train`


class Entrant(NamedTuple):
    name: str
    varied: dict[str, Any]
    settings: dict[str, Any]  # all that `train` is given, but the seed
    rates: Sequence[float]


@dataclasses.dataclass(frozen=True)
class Row:
    """One setting. Figures are means over its seeds, and a deviation needs two of them."""

    name: str
    arch: str
    varied: dict[str, Any]
    parameters: int
    tokens: int  # trained on, by one seed
    learning_rate: float
    val_loss: float | None  # in windows from empty state
    val_loss_sd: float | None
    val_loss_with_context: float | None
    val_loss_with_context_sd: float | None
    val_bits_per_byte: float | None
    tokens_per_second: float | None
    sweep: dict[str, float | None]  # the first seed's loss at each rate; None where it diverged
    seeds: list[int]
    runs: list[str]


def new_folder() -> Path:
    return runs.DEFAULT_PARENT / time.strftime("compare-%Y%m%d-%H%M%S")


def compare(
    out: str | Path,
    *,
    archs: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    learning_rates: Sequence[float] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    match: bool | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    observer: Observer | None = None,
    on_run: Callable[[str, Summary], None] = lambda name, summary: None,
    **settings: Any,
) -> list[Row]:
    """Train each architecture with each combination of the values in `vary`, into folders under `out`.

    `settings` and `config` are `train`'s. Each model takes its best of `learning_rates` on the first seed.
    The same call, or `resume` alone, continues a stopped comparison. `on_run` is told of each run that ends.
    """
    folder = Path(out).expanduser()
    from_file = read_config_file(config) if config is not None else {}
    from_file.pop("out", None)
    shared = merge(from_file, settings)
    arch, seed = shared.pop("arch", None), shared.pop("seed", None)
    asked = {
        "archs": archs or ([arch] if arch else None),
        "seeds": seeds or (None if seed is None else [seed]),
        "learning_rates": learning_rates,
    }
    lists = {name: list(dict.fromkeys(values)) for name, values in asked.items() if values}
    given = {**lists, "vary": vary or None, "match": match, "shared": shared}
    plan = _open(folder, {name: value for name, value in given.items() if value is not None}, resume)
    entrants = _entrants(plan)

    def train(entrant: Entrant, rate: float, seed: int) -> Summary:
        name = f"{entrant.name},lr={rate},seed={seed}"
        run, own = folder / name, {**entrant.settings, "learning_rate": rate, "seed": seed}
        if begun := (run / SETTINGS).exists():
            # A run keeps its saved settings. The FFN is passed so that one made for other rivals is refused.
            own = {key: own[key] for key in own.keys() & {*FREE_ON_RESUME, "ffn_ratio", "ffn_multiple"}}
        summary = job.train(run, resume=begun, observer=observer, **own)
        on_run(name, summary)
        return summary

    folder.mkdir(parents=True, exist_ok=True)
    storage.write_json(folder / PLAN, dataclasses.asdict(plan))
    try:
        sweeps = [_sweep(entrant, plan.seeds[0], train) for entrant in entrants]
    finally:
        # A mistake in the data shows when the first run reads it, and must leave nothing behind.
        if [path.name for path in folder.iterdir()] == [PLAN]:
            (folder / PLAN).unlink()
            folder.rmdir()
    rates = [_best(sweep) for sweep in sweeps]
    found = [[sweep[rate]] for sweep, rate in zip(sweeps, rates, strict=True)]
    for seed in plan.seeds[1:]:
        for entrant, rate, summaries in zip(entrants, rates, found, strict=True):
            summaries.append(train(entrant, rate, seed))

    rows = [_row(*parts, plan.seeds) for parts in zip(entrants, sweeps, found, strict=True)]
    # With chats each model gets its own --seq-len, so its tokens and position table can differ.
    if len({row.tokens for row in rows}) > 1 or (plan.match and not are_equal([r.parameters for r in rows])):
        logger.warning("These models did not get equal tokens and parameters. Give them one --seq-len.")
    storage.write_json(folder / RESULTS, {"rows": [dataclasses.asdict(row) for row in rows]})
    plot(folder / PLOT, rows)
    return rows


def _open(folder: Path, given: dict[str, Any], resume: bool) -> Plan:
    """The plan for `folder`. One that has begun may get other architectures, seeds or rates, and no more."""
    check_writable(folder)
    if not (folder / PLAN).exists():
        if resume:
            raise UserError(f"{folder} holds no comparison to resume: {PLAN} is missing")
        if folder.exists() and any(path.name != ".DS_Store" for path in folder.iterdir()):
            raise UserError(f"{folder} is not empty, and compare overwrites nothing: change --out")
        return Plan(**given)
    try:
        saved = Plan(**storage.read_json(folder / PLAN))
    except TypeError as error:
        raise UserError(f"{folder / PLAN} is damaged: {error}") from None
    plan = Plan(**given)
    if resume:
        plan = dataclasses.replace(saved, **{**given, "shared": {**saved.shared, **given["shared"]}})
    old, new = ({**each.shared, "match": each.match} for each in (saved, plan))
    if changed := sorted(name for name in {*old, *new} - {*FREE_ON_RESUME} if old.get(name) != new.get(name)):
        raise UserError(
            f"{folder} holds a comparison with another {', '.join(map(flag, changed))}: "
            "continue it with --out and --resume alone, or change --out"
        )
    return plan


def _entrants(plan: Plan) -> list[Entrant]:
    """Every setting to train, checked as far as that needs no data."""
    _check(plan)
    # A size, even the default one, puts the paper's models on the same recipe as the others.
    shared = {"size": "tiny", **plan.shared}
    if "iters" in shared:
        shared.setdefault("steps_per_eval", math.ceil(new_settings(shared).recipe.iters / POINTS))

    entrants, configs = [], []
    vocab_size = load_tokenizer(shared.get("tokenizer", "byte")).vocab_size
    for arch, *values in itertools.product(plan.archs, *map(dict.fromkeys, plan.vary.values())):
        varied = dict(zip(plan.vary, values, strict=True))
        given = {**shared, "arch": arch, **varied}
        own = new_settings(given)
        for seed, rate in itertools.product(plan.seeds, plan.learning_rates or [own.recipe.learning_rate]):
            own.changed(seed=seed, learning_rate=rate)
        configs.append(dataclasses.replace(own.model, vocab_size=vocab_size))
        check_fit(dataclasses.replace(own, model=configs[-1]), 1, chats=True)
        name = ",".join([arch, *(f"{key}={value}" for key, value in varied.items())])
        entrants.append(Entrant(name, varied, given, plan.learning_rates or [own.recipe.learning_rate]))
    if not plan.match:
        return entrants

    counts = {}
    for entrant, config in zip(entrants, match_parameters(configs), strict=True):
        entrant.settings.update(ffn_ratio=config.ffn_ratio, ffn_multiple=config.ffn_multiple)
        counts[entrant.name] = parameters_of(config)
    if not are_equal(counts.values()):
        sizes = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise UserError(f"no FFN width gives these models equal parameters ({sizes}): add --no-match")
    return entrants


def _check(plan: Plan) -> None:
    check_names(plan.vary, " in --vary")
    for name, why in {"minutes": "unequal tokens", "init_from": "one shape"}.items():
        if name in plan.shared:
            raise UserError(f"{flag(name)} would give the models {why}, so compare does not take it")
    if plan.learning_rates and "learning_rate" in {*plan.shared, *plan.vary}:
        raise UserError("--learning-rates chooses the learning rate: leave out the other")
    for name, values in plan.vary.items():
        if (
            name == "arch"
            or name in BATCHES
            or (SECTION_OF[name] not in ("model", "recipe") and name != "dtype")
        ):
            raise UserError(
                f"--vary takes settings of the model and the optimizer, not {name}: every run gets the same "
                "batches, and --arch and --seeds take several values"
            )
        if not values or name in plan.shared:
            raise UserError(f"--vary needs values for {name}, and no {flag(name)} beside it")
        if plan.match and name == "ffn_ratio":
            raise UserError("equal parameters decide ffn_ratio: add --no-match to vary it")


Sweep = dict[float, Summary]


def _sweep(entrant: Entrant, seed: int, train: Callable[[Entrant, float, int], Summary]) -> Sweep:
    """The runs that did not diverge, by rate."""
    sweep = {}
    for rate in entrant.rates:
        try:
            sweep[rate] = train(entrant, rate, seed)
        except DivergenceError:
            if not sweep and rate == entrant.rates[-1]:
                raise
            logger.warning("%s diverged at a learning rate of %g.", entrant.name, rate)
    if len(entrant.rates) > 1 and _best(sweep) in (min(entrant.rates), max(entrant.rates)):
        logger.warning("%s is best at %g, an end of the sweep: try beyond it.", entrant.name, _best(sweep))
    return sweep


def _best(sweep: Sweep) -> float:
    return min(sweep, key=lambda rate: math.inf if (loss := sweep[rate].val_loss) is None else loss)


def _row(entrant: Entrant, sweep: Sweep, summaries: list[Summary], seeds: Sequence[int]) -> Row:
    def figure(summarise: Callable[[list[float]], float], name: str) -> float | None:
        with suppress(TypeError, statistics.StatisticsError):  # a run lacks it, or there is one seed
            return summarise([getattr(summary, name) for summary in summaries])
        return None

    losses = ("val_loss", "val_loss_with_context")
    means = {
        name: figure(statistics.mean, name) for name in (*losses, "val_bits_per_byte", "tokens_per_second")
    }
    return Row(
        name=entrant.name,
        arch=summaries[0].arch,
        varied=entrant.varied,
        parameters=summaries[0].parameters,
        tokens=summaries[0].tokens,
        learning_rate=_best(sweep),
        sweep={str(rate): sweep[rate].val_loss if rate in sweep else None for rate in entrant.rates},
        seeds=list(seeds),
        runs=[summary.out for summary in summaries],
        **means,
        **{f"{name}_sd": figure(statistics.stdev, name) for name in losses},
    )


def plot(path: str | Path, rows: Sequence[Row]) -> None:
    """Each setting's mean validation loss by step, in a band of one deviation."""
    series, bands = {}, {}
    for row in rows:
        curves = [
            {r["step"]: r["val_loss"] for r in read_metrics(run) if "val_loss" in r} for run in row.runs
        ]
        steps = sorted(set.intersection(*map(set, curves)))
        losses = np.array([[curve[step] for step in steps] for curve in curves])
        series[row.name] = steps, losses.mean(axis=0)
        if len(curves) > 1:
            bands[row.name] = losses.std(axis=0, ddof=1)
    seeds = len(rows[0].seeds)
    title = f"{rows[0].tokens:,} tokens; " + (
        f"mean ± deviation of {seeds} seeds" if seeds > 1 else "one seed"
    )
    line_plot(
        path,
        series,
        xlabel="step",
        ylabel="validation loss in windows (nats a token)",
        title=title,
        bands=bands,
    )
