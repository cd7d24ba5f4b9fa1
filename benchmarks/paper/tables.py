"""Each table: the published figure, ours, and for a hybrid ours with the authors' centred convolution."""

from collections.abc import Callable, Sequence
from typing import Any

from mlx_triple.models.config import make_config
from mlx_triple.models.cost import forward_flops

from ..ledger import NOT_RUN, Ledger, Result, Table, cell
from . import experiments

ONE_SEED, THREE_SEEDS, MINIMIND_SEEDS = (7,), (7, 19, 29), (11, 22, 33)
S8 = {"state_dim": 8}
COMPARISON = ["Published", "Ours", "Ours, centred†"]

LEAK_RUNS = {
    "transformer": ("transformer", False),
    "triple-hybrid": ("triple-hybrid", False),
    "triple-hybrid, centred†": ("triple-hybrid", True),
}


class Tables:
    """`full` chooses the full data sets over the stand-ins."""

    def __init__(self, full: bool) -> None:
        self.full = full

    def all(self) -> dict[str, Callable[[Ledger], Table]]:
        tables = (self.table1, self.matched, self.leak, self.table2, self.table3, self.table4)
        follow_ups = (self.recall4, self.recall1, self.follow_ups, self.recall3, self.speed, self.table5)
        return {table.__name__.replace("_", "-"): table for table in (*tables, *follow_ups)}

    def _compare(
        self,
        ledger: Ledger,
        experiment: Callable[..., Result],
        shown: tuple[str, str],
        arch: str,
        seeds: Sequence[int],
        **settings: Any,
    ) -> list[str]:
        """Our figure, and the one with the centred convolution if the model has a convolution."""

        def figure(centred: bool) -> str:
            runs = (
                ledger.get(experiment, arch=arch, seed=seed, centred=centred, **settings) for seed in seeds
            )
            return cell(runs, *shown)

        return [figure(False), figure(True) if make_config(arch).conv else ""]

    def _bytes(self, ledger: Ledger, rows: Sequence[tuple[str, dict[str, int], Sequence[int], str]]) -> Table:
        return ["Model, bits/byte", *COMPARISON], [
            [
                _label(arch, shape),
                published,
                *self._compare(
                    ledger, experiments.byte_lm, ("bits", ".3f"), arch, seeds, full=self.full, **shape
                ),
            ]
            for arch, shape, seeds, published in rows
        ]

    def _recall(
        self, ledger: Ledger, iters: int, rows: Sequence[tuple[str, dict, Sequence[int], str]]
    ) -> Table:
        shown = ("accuracy", ".1%")
        return [f"Model, recall after {iters} steps", *COMPARISON], [
            [
                _label(arch, shape),
                published,
                *self._compare(ledger, experiments.paper_recall, shown, arch, seeds, iters=iters, **shape),
            ]
            for arch, shape, seeds, published in rows
        ]

    def table1(self, ledger: Ledger) -> Table:
        published = {
            "transformer": "5.124",
            "triple-latent": "5.022",
            "triple-slot": "5.041",
            "triple-hybrid": "4.766†",
        }
        return self._bytes(ledger, [(arch, {}, ONE_SEED, bits) for arch, bits in published.items()])

    def recall1(self, ledger: Ledger) -> Table:
        published = {
            "transformer": "25.4%",
            "triple-latent": "13.4%",
            "triple-slot": "13.4%",
            "triple-hybrid": "13.4%",
        }
        return self._recall(ledger, 200, [(arch, {}, ONE_SEED, figure) for arch, figure in published.items()])

    def matched(self, ledger: Ledger) -> Table:
        rows = [
            ("triple-latent", {"d_model": 60}, ONE_SEED, "5.114"),
            ("triple-slot", {"d_model": 60}, ONE_SEED, "5.126"),
            ("triple-hybrid", {"d_model": 56}, ONE_SEED, "5.067†"),
            ("transformer", {}, THREE_SEEDS, "5.143"),
            ("triple-hybrid", S8, THREE_SEEDS, "4.806†"),
        ]
        return self._bytes(ledger, rows)

    def table2(self, ledger: Ledger) -> Table:
        published = {
            "transformer-swiglu": ("7.317", "4.28%"),
            "triple-latent": ("7.295", "5.28%"),
            "transformer-plus-triple": ("7.239", "5.21%"),
            "triple-hybrid": ("7.035†", "6.07%†"),
            "gated-hybrid": ("6.766†", "7.17%†"),
        }
        return ["Model", *COMPARISON], [
            [
                f"`{arch}`, {shown[0]}",
                figures[index],
                *self._compare(ledger, experiments.minimind_lm, shown, arch, MINIMIND_SEEDS, full=self.full),
            ]
            for index, shown in enumerate([("loss", ".3f"), ("accuracy", ".2%")])
            for arch, figures in published.items()
        ]

    def table3(self, ledger: Ledger) -> Table:
        return self._bytes(ledger, [(arch, S8, ONE_SEED, f"{bits}†") for arch, bits in _TABLE_3.items()])

    def recall3(self, ledger: Ledger) -> Table:
        return self._recall(ledger, 200, [(arch, S8, ONE_SEED, "13.4%") for arch in _TABLE_3])

    def table4(self, ledger: Ledger) -> Table:
        rows = [("transformer", {}, "5.144"), ("triple-hybrid", S8, "4.843†"), ("gated-hybrid", S8, "3.595†")]
        return self._bytes(ledger, [(arch, shape, THREE_SEEDS, bits) for arch, shape, bits in rows])

    def recall4(self, ledger: Ledger) -> Table:
        rows = [
            ("transformer", {}, THREE_SEEDS, "25.0% (best 25.6%)"),
            ("triple-hybrid", S8, THREE_SEEDS, "11.6% (best 12.0%)"),
            ("gated-hybrid", S8, THREE_SEEDS, "41.9% (best 100%)"),
        ]
        return self._recall(ledger, 500, rows)

    def follow_ups(self, ledger: Ledger) -> Table:
        rows = [
            ("gated-hybrid", S8, ONE_SEED, "100%"),
            ("gated-hybrid", {**S8, "d_model": 80}, ONE_SEED, "67.2%"),
            ("gated-hybrid", {**S8, "d_model": 96}, ONE_SEED, "12.0%"),
            ("gated-hybrid", {**S8, "stable": True}, ONE_SEED, "12.7%"),
            ("transformer-plus-triple", {}, ONE_SEED, "23.4%"),
        ]
        return self._recall(ledger, 500, rows)

    def speed(self, ledger: Ledger) -> Table:
        training = {
            "transformer-swiglu": 1,
            "triple-latent": 10.8,
            "transformer-plus-triple": 5.8,
            "triple-hybrid": 11.0,
            "gated-hybrid": 35.9,
        }
        forward = {
            "transformer": (602_684, 344_185),
            "triple-hybrid": (18_433, 18_870),
            "gated-hybrid": (5_659, 4_910),
        }
        times = ledger.get(experiments.minimind_time, archs=",".join(training))
        speeds = ledger.get(experiments.throughput, archs=",".join(forward))
        rows: list[Sequence[object]] = [
            [
                f"Table 2, training time: `{arch}`",
                f"{published}×",
                f"{times[arch]:.2f}×" if times else NOT_RUN,
            ]
            for arch, published in list(training.items())[1:]
        ]
        for index, length in enumerate((64, 512)):
            for arch, published in forward.items():
                theirs = f"{published[index]:,} ({published[index] / forward['transformer'][index]:.2f}×)"
                ours = NOT_RUN
                if speeds:
                    speed = speeds[f"{arch} {length}"]
                    ours = f"{speed:,.0f} ({speed / speeds[f'transformer {length}']:.2f}×)"
                rows.append([f"Table 4, tokens/s at {length}: `{arch}`", theirs, ours])
        return ["Figure, and its ratio to the Transformer's", "Published", "Ours"], rows

    def table5(self, ledger: Ledger) -> Table:
        published = {
            "transformer": "24.1, 54.6, 369.3",
            "triple-hybrid": "21.8, 43.5, 174.0",
            "gated-hybrid": "25.8, 52.1, 220.9",
        }

        def count(arch: str, as_published: bool) -> str:
            flops = (
                forward_flops(make_config(arch, **S8), n, as_published=as_published) for n in (64, 128, 512)
            )
            return ", ".join(f"{total / 1e6:.1f}" for total in flops)

        columns = ["MFLOPs at lengths 64, 128, 512", "Published", "Ours, counted alike", "As computed here"]
        return columns, [
            [f"`{arch}`", row, count(arch, True), count(arch, False)] for arch, row in published.items()
        ]

    def leak_runs(self, ledger: Ledger) -> dict[str, Result | None]:
        return {
            label: ledger.get(experiments.leak, arch=arch, centred=centred, full=self.full)
            for label, (arch, centred) in LEAK_RUNS.items()
        }

    def leak(self, ledger: Ledger) -> Table:
        runs = self.leak_runs(ledger).values()
        fields = {f"Logits at position {place} move by": (f"moved_{place}", ".2f") for place in range(17, 21)}
        fields |= {
            f"Bits/byte after {steps} steps": (f"bits_{steps}", ".3f") for steps in experiments.LEAK_STEPS
        }
        rows = [[name, *(cell([run], *shown) for run in runs)] for name, shown in fields.items()]
        return ["", *LEAK_RUNS], list(rows)


_TABLE_3 = {
    "assoc-sum": 4.835,
    "assoc-concat": 4.767,
    "assoc-logits": 3.664,
    "assoc-serial-sum": 4.834,
    "assoc-prev-logits": 3.657,
    "assoc-last-logits": "3.680",
}


def _label(arch: str, shape: dict[str, Any]) -> str:
    names = {"state_dim": "S = {}", "d_model": "width {}", "stable": "stabilised"}
    return ", ".join([f"`{arch}`", *(names[name].format(value) for name, value in shape.items())])
