"""Tables and plots of the results."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlx_triple import profiling
from mlx_triple.models.config import SIZES
from mlx_triple.support.plots import line_plot

from . import targets
from .models import BASELINE, PAPER_ARCHS, RIVAL
from .targets import Results, find

Row = dict[str, Any]
ABSENT = "–"


class Table(NamedTuple):
    name: str
    columns: Sequence[str]
    rows: list[list[str]]


def _distinct(rows: list[Row], *fields: str) -> list[tuple[Any, ...]]:
    return list(dict.fromkeys(tuple(row[field] for field in fields) for row in rows))


def _speed(row: Row, with_ratio: bool = True) -> str:
    if not row:
        return ABSENT
    ratio = f" ({row['ratio']:.2f}×)" if with_ratio and row["ratio"] is not None else ""
    return f"{row['tokens_per_second']:,.0f}{ratio}"


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f}"


def _lengths(rows: list[Row], mode: str) -> list[int]:
    return sorted(row["seq_len"] for row in rows if row["mode"] == mode)


def _models(result: Row) -> Iterator[Table]:
    rows, skipped = result["rows"], result["skipped"]
    grid = [row for row in rows + skipped if row["group"] in SIZES]
    lengths = sorted({row["seq_len"] for row in grid})
    lines = [
        [size, mode, *(_speed(find(rows, group=size, mode=mode, arch="triple", seq_len=n)) for n in lengths)]
        for size in SIZES
        if find(grid, group=size)
        for mode in profiling.MODES
    ]
    yield Table("models", ["Size", "Mode", *(f"At {n:,}" for n in lengths)], lines)

    lines = [
        [f"{length}", *(_speed(find(rows, group=group, arch=arch, seq_len=length)) for arch in PAPER_ARCHS)]
        for group, length in _distinct(rows, "group", "seq_len")
        if group == "paper"
    ]
    yield Table("paper", ["Length", *(f"`{arch}`" for arch in PAPER_ARCHS)], lines)

    lines = [
        [row["group"], row["mode"], f"{row['batch_size']} × {row['seq_len']:,}", _speed(row)]
        for row in rows
        if row["arch"] == "triple" and row["group"] not in (*SIZES, RIVAL)
    ]
    yield Table("awkward", ["Shape", "Mode", "Batch × length", "Tokens/s of `triple`"], lines)

    lines = [
        [mode, f"{batch} × {length:,}"]
        + [
            _speed(find(rows, group=RIVAL, arch=a, mode=mode, seq_len=length), a != RIVAL)
            for a in (RIVAL, "triple")
        ]
        for group, mode, batch, length in _distinct(rows, "group", "mode", "batch_size", "seq_len")
        if group == RIVAL
    ]
    yield Table("rival", ["Mode", "Batch × length", f"`{RIVAL}`", "`triple`"], lines)

    lines = []
    for group, arch, reason in _distinct(skipped, "group", "arch", "reason"):
        own = [row for row in skipped if (row["group"], row["arch"], row["reason"]) == (group, arch, reason)]
        by_mode = ["; ".join(f"{n:,}" for n in _lengths(own, m)) for m in profiling.MODES]
        lines.append([group, f"`{arch}`", reason, *(text or ABSENT for text in by_mode)])
    yield Table(
        "skipped",
        ["Size", "Model", "Skipped for lack of", *(f"Lengths, {m}" for m in profiling.MODES)],
        lines,
    )


def _kernels(result: Row) -> Iterator[Table]:
    names = {"kernel": "Kernel", "plain": "Plain", "peer": "flash-linear-attention", "floor": "Floor"}
    names = {name: title for name, title in names.items() if any(name in row for row in result["rows"])}
    lines = []
    for forward, both in zip(result["rows"][::2], result["rows"][1::2], strict=True):
        times = [
            " / ".join(
                f"{row[name]['median'] * 1e3:.3g}" if name in row else ABSENT for row in (forward, both)
            )
            for name in names
        ]
        memory = " / ".join(
            _megabytes(both[n]["peak_memory_bytes"]) for n in ("kernel", "plain") if n in both
        )
        shape = f"{both['batch']} × {both['length']:,}, {both['shape']}"
        lines.append([f"`{both['op']}`", shape, *times, memory])
    yield Table("kernels", ["Op", "Shape", *(f"{title}, ms" for title in names.values()), "Peak MB"], lines)


def _scaling(result: Row) -> Iterator[Table]:
    short, long = result["speed"][::2], result["speed"][1::2]
    lines = [[a["group"], a["mode"], _speed(a, False), _speed(b)] for a, b in zip(short, long, strict=True)]
    yield Table("scaling", ["Size", "Mode", *(f"At {rows[0]['seq_len']:,}" for rows in (short, long))], lines)
    lines = []
    for row in result.get("memory", ()):
        peak, length = row["peak_memory_bytes"], row["seq_len"]
        lines.append([row["form"], f"{length:,}", _megabytes(peak), f"{peak / length:,.0f}"])
    yield Table("memory", ["Form", "Length", "Peak MB", "Bytes a token"], lines)


def _lookup(result: Row) -> Iterator[Table]:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"

    lines = [
        [row["case"], *(f"{number(row[key])} {row[f'{key}_label']}" for key in ("value", "against"))]
        for row in result["rows"]
    ]
    yield Table("lookup", ["Figure", "Measured", "Compared with"], lines)


def _traffic(result: Row) -> Iterator[Table]:
    def totals(cost: Row) -> str:
        launches, moved = (sum(cost[name].values()) for name in ("launches", "bytes_moved"))
        return f"{launches:,} launches, {moved / 1e6:,.0f} MB"

    lines = [
        [row["group"], row["mode"], f"{row['batch']} × {row['seq_len']:,}"]
        + [totals(row[name]) for name in ("kernel", "plain", "baseline")]
        for row in result["rows"]
    ]
    columns = ["Size", "Mode", "Batch × length", "`triple`, kernels", "`triple`, plain", f"`{BASELINE}`"]
    yield Table("traffic", columns, lines)


def _commands(result: Row) -> Iterator[Table]:
    lines = [
        [
            f"`{row['command']}`",
            f"{row['input_bytes'] / 1000.0:,.0f}" if row["input_bytes"] else ABSENT,
            f"{row['first_seconds']:.2f}",
            f"{row['median_seconds']:.2f}",
            ABSENT if row["spread"] is None else f"{row['spread']:.0%}",
        ]
        for row in result["rows"]
    ]
    yield Table("commands", ["Command", "Size of FILE, kB", "First run, s", "Median, s", "Spread"], lines)


_TABLES: dict[str, Callable[[Row], Iterator[Table]]] = {
    "models": _models,
    "scaling": _scaling,
    "lookup": _lookup,
    "kernels": _kernels,
    "traffic": _traffic,
    "commands": _commands,
}


def tables(results: Results) -> Iterator[Table]:
    for section, result in results.items():
        yield from _TABLES[section](result)
    machines = []
    for (hardware,) in _distinct(list(results.values()), "hardware"):
        own = {name: result for name, result in results.items() if result["hardware"] == hardware}
        totals = (sum(result.get(key, 0) for result in own.values()) for key in ("seconds", "cases_left"))
        machines.append([hardware, ", ".join(own), *(f"{total:,.0f}" for total in totals)])
    yield Table("hardware", ["Hardware", "Sections", "Seconds", "Cases left when time ran out"], machines)
    lines = [
        [
            target.name,
            f"{'≤' if target.at_most else '≥'} {target.aim:g}{target.unit}",
            ABSENT if target.worst is None else f"{target.worst:.2f}{target.unit}",
            target.verdict,
        ]
        for target in targets.judge(results)
    ]
    yield Table("targets", ["Target", "Aim", "Worst case", "Result"], lines)


def plot_models(result: Row, size: str, path: Path) -> None:
    rows = [row for row in result["rows"] if row["group"] == size]
    measurements = [profiling.Measurement(**{k: v for k, v in row.items() if k != "group"}) for row in rows]
    profiling.plot(path, measurements, f"{size}: {result['hardware']}")


def plot_kernels(result: Row, path: Path) -> None:
    series: dict[str, tuple[list[int], list[float]]] = {}
    for row in sorted(result["rows"], key=lambda row: row["length"]):
        for name in ("kernel", "plain", "peer"):
            if row["backward"] and not row["awkward"] and name in row:
                lengths, speeds = series.setdefault(f"{row['op']}, {row['shape']}, {name}", ([], []))
                lengths.append(row["length"])
                speeds.append(row["batch"] * row["length"] / row[name]["median"])
    labels = {
        "xlabel": "sequence length",
        "ylabel": "tokens/s, forward + backward",
        "title": result["hardware"],
    }
    line_plot(path, series, logx=True, logy=True, **labels)
