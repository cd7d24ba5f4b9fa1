"""The speed targets, each judged by its worst case in the results."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .lookup import AIMS
from .models import BASELINE, CPU_TARGET_LENGTH, GPU_DECODE_LENGTH, GPU_TARGETS, PAPER_ARCHS, PAPER_LENGTHS
from .settings import CPU

Results = dict[str, dict[str, Any]]
Figures = list[float | None]  # None is a case that the target covers and the results lack


class Target(NamedTuple):
    name: str
    aim: float
    figures: Figures
    at_most: bool = False
    unit: str = "×"

    @property
    def worst(self) -> float | None:
        return (max if self.at_most else min)((x for x in self.figures if x is not None), default=None)

    @property
    def verdict(self) -> str:
        if self.worst is None:
            return "not measured"
        if self.worst > self.aim if self.at_most else self.worst < self.aim:
            return "missed"
        return "met where measured" if None in self.figures else "met"


def find(rows: list[dict[str, Any]], **wanted: Any) -> dict[str, Any]:
    return next((row for row in rows if wanted.items() <= row.items()), {})


def _rows(
    results: Results, section: str, device: str | None = None, key: str = "rows"
) -> list[dict[str, Any]]:
    """A section's rows, if it ran in full on that kind of device."""
    result = results.get(section)
    return (
        result.get(key, []) if result and not result["quick"] and device in (None, result["device"]) else []
    )


def _ratio(top: dict[str, Any] | None, bottom: dict[str, Any] | None, field: str) -> float | None:
    return top[field] / bottom[field] if top and bottom else None


def _kernel_targets(results: Results) -> Iterator[Target]:
    rows = [row for row in _rows(results, "kernels", "gpu") if row["backward"] and row["length"] >= 512]
    scans = [row for row in rows if row["op"] == "triple_scan" and row["state_dim"] <= 32]
    figures = [_ratio(row.get("peer"), row.get("kernel"), "median") for row in scans]
    yield Target("GPU: scan against flash-linear-attention, forward + backward, S ≤ 32", 2, figures)
    for op in ("triple_scan", "slot_scan", "topk_retrieve"):
        pairs = [(row["plain"], row.get("kernel")) for row in rows if row["op"] == op]
        name = f"GPU: `{op}` against the plain path, forward + backward"
        yield Target(name, 3, [_ratio(plain, kernel, "median") for plain, kernel in pairs])
        memory = [_ratio(kernel, plain, "peak_memory_bytes") for plain, kernel in pairs]
        yield Target(f"{name}: memory", 0.5, memory, at_most=True)


def _against_baseline(rows: list[dict[str, Any]], sizes: tuple[str, ...], length: int) -> Figures:
    return [
        find(rows, group=size, arch="triple", mode=mode, seq_len=length).get("ratio")
        for size in sizes
        for mode in ("forward", "train")
    ]


def _model_targets(results: Results) -> Iterator[Target]:
    rows = _rows(results, "models", "gpu")
    for arch in PAPER_ARCHS[1:]:
        figures = [find(rows, group="paper", arch=arch, seq_len=n).get("ratio") for n in PAPER_LENGTHS]
        yield Target(f"GPU: `{arch}` against `transformer`, the paper's setting", 1, figures)
    for length, aim in GPU_TARGETS.items():
        name = f"GPU: `triple` against `{BASELINE}` at {length:,}, `small` and `base`, forward and train"
        yield Target(name, aim, _against_baseline(rows, ("small", "base"), length))
    setting = {"group": "base", "mode": "decode", "seq_len": GPU_DECODE_LENGTH, "batch_size": 32}
    ours, baseline = (find(rows, arch=arch, **setting) for arch in ("triple", BASELINE))
    name = f"GPU: decoding against `{BASELINE}`, `base`, batch 32, context {GPU_DECODE_LENGTH:,}"
    yield Target(name, 2, [ours.get("ratio")])
    yield Target(f"{name}: cache", 0.1, [_ratio(ours, baseline, "cache_bytes")], at_most=True)

    name = (
        f"CPU: `triple` against `{BASELINE}` at {CPU_TARGET_LENGTH:,}, `tiny` and `small`, forward and train"
    )
    yield Target(
        name, 2, _against_baseline(_rows(results, "models", "cpu"), ("tiny", "small"), CPU_TARGET_LENGTH)
    )


def _scaling_targets(results: Results) -> Iterator[Target]:
    short, long = CPU.scaling_lengths
    rows = _rows(results, "scaling", key="speed")
    for mode in ("forward", "decode"):
        figures = [row["ratio"] for row in rows if (row["mode"], row["seq_len"]) == (mode, long)]
        yield Target(f"`triple` at {long:,} against itself at {short:,}, {mode}", 0.7, figures)
    rows = _rows(results, "scaling", key="memory")
    growth: Figures = []
    for form in dict.fromkeys(row["form"] for row in rows):
        per_token = [row["peak_memory_bytes"] / row["seq_len"] for row in rows if row["form"] == form]
        growth.append(per_token[-1] / per_token[0])
    yield Target("Retrieval's memory a token, longest length against shortest", 1.25, growth, at_most=True)


def _lookup_targets(results: Results) -> Iterator[Target]:
    for key, aim in AIMS.items():
        figures = [row["figure"] for row in _rows(results, "lookup") if row["aim"] == key]
        yield Target(aim.name, aim.value, figures, aim.at_most, aim.unit)


def judge(results: Results) -> list[Target]:
    judged = []
    for section, make in (
        ("kernels", _kernel_targets),
        ("models", _model_targets),
        ("scaling", _scaling_targets),
        ("lookup", _lookup_targets),
    ):
        # The models' targets name their cases. The others cover whatever their section would have measured.
        unreached = [None] if section != "models" and results.get(section, {}).get("cases_left") else []
        judged += [target._replace(figures=target.figures + unreached) for target in make(results)]
    return judged
