"""Measure the kernels, the models and the commands, and judge the speed targets."""

import argparse
import collections
import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import common
from . import commands, kernels, lookup, models, report, scaling, settings, traffic

SECTIONS = {
    "models": models,
    "scaling": scaling,
    "lookup": lookup,
    "kernels": kernels,
    "traffic": traffic,
    "commands": commands,
}
PAGE = "performance.md"
PUBLISHED_SIZE = "small"
# docs/paper.md has the paper's setting, and the page's dashes show what was skipped.
REPORT_ONLY = ("paper", "skipped")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", action="append", choices=SECTIONS, help="run this section; repeatable")
    parser.add_argument(
        "--minutes", type=float, help="start no case after this long (default: 4, or 90 on a GPU)"
    )
    parser.add_argument("--quick", action="store_true", help="a few tiny cases, to see that it runs")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, help="a new folder for the results (default: one under runs/)")
    where.add_argument(
        "--publish", action="store_true", help=f"replace the committed results and docs/{PAGE}"
    )
    options = parser.parse_args(arguments)
    if options.minutes is not None and not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if options.publish and options.quick:
        parser.error("--quick results are not for publishing")
    if options.out and options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        parser.error(f"{options.out} already exists; --out takes a new or empty folder")
    return options


def measure(names: Iterable[str], chosen: settings.Settings, folder: Path) -> None:
    """Run the sections' cases, the most telling first, and save a section whenever one of its cases ends."""
    tasks = [(name, task) for name in names for task in SECTIONS[name].tasks(chosen)]
    waiting = collections.Counter(name for name, _ in tasks)
    facts = {
        "device": "gpu" if settings.on_gpu() else "cpu",
        "quick": chosen.quick,
        "repeats": chosen.repeats,
    }
    results: dict[str, dict[str, Any]] = {}
    for name, task in sorted(tasks, key=lambda pair: pair[1].rank):
        started = time.monotonic()
        if chosen.seconds_left() > 0:
            print(f"{name}: {task.label}", file=sys.stderr, flush=True)
            found = task.measure()
        elif task.late and name in results:
            found = task.late
        else:
            continue
        result = results.setdefault(name, {**facts, "seconds": 0.0, "rows": []})
        for key, values in found.items():
            held = result.setdefault(key, [])
            held += [value for value in values if value not in held]
        waiting[name] -= 1
        result.update(seconds=result["seconds"] + time.monotonic() - started, cases_left=waiting[name])
        common.save_result(f"speed_{name}", result, folder)
    for result in results.values():
        for note in result.get("notes", ()):
            print(note, file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    folder = (
        common.RESULTS if options.publish else options.out or Path(time.strftime("runs/speed-%Y%m%d-%H%M%S"))
    )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        measure(
            dict.fromkeys(options.only or SECTIONS), settings.choose(options.quick, options.minutes), folder
        )
    except KeyboardInterrupt:
        print("stopped; reporting the cases that ended", file=sys.stderr)

    paths = {name: folder / f"speed_{name}.json" for name in SECTIONS}
    results = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
    tables = [t for t in report.tables(results) if not (options.publish and t.name in REPORT_ONLY)]
    page = common.DOCS / PAGE if options.publish else (folder / "report.md").resolve()
    if not options.publish:
        page.write_text("".join(f"## {name}\n\n<!-- {name} -->\n<!-- /{name} -->\n\n" for name, *_ in tables))
    for table in tables:
        common.publish_table(str(page), *table)

    if "models" in results:
        sizes = {row["group"] for row in results["models"]["rows"]} & set(report.SIZES)
        for size in sizes & {PUBLISHED_SIZE} if options.publish else sizes:
            report.plot_models(results["models"], size, page.with_name(f"speed-{size}.png"))
    if "kernels" in results and not options.publish:
        report.plot_kernels(results["kernels"], page.with_name("speed-kernels.png"))
    print(f"results: {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
