"""Measure the kernels, the models and the commands, and judge the speed targets."""

import argparse
import json
import sys
import time
from pathlib import Path

from .. import common
from . import commands, kernels, models, report, scaling, settings, traffic

SECTIONS = {
    "models": models,
    "scaling": scaling,
    "kernels": kernels,
    "traffic": traffic,
    "commands": commands,
}
PAGE = "performance.md"
PUBLISHED_SIZE = "small"


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", action="append", choices=SECTIONS, help="run this section; repeatable")
    parser.add_argument("--quick", action="store_true", help="a few tiny cases, to see that it runs")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, help="a new folder for the results (default: one under runs/)")
    where.add_argument(
        "--publish", action="store_true", help=f"replace the committed results and docs/{PAGE}"
    )
    options = parser.parse_args(arguments)
    if options.publish and options.quick:
        parser.error("--quick results are not for publishing")
    if options.out and options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        parser.error(f"{options.out} already exists; --out takes a new or empty folder")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    folder = (
        common.RESULTS if options.publish else options.out or Path(time.strftime("runs/speed-%Y%m%d-%H%M%S"))
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(options.only or SECTIONS):
        started = time.monotonic()
        result = SECTIONS[name].run(settings.choose(options.quick))
        facts = {"device": "gpu" if settings.on_gpu() else "cpu", "quick": options.quick}
        common.save_result(
            f"speed_{name}", {**facts, "seconds": time.monotonic() - started, **result}, folder
        )
        for note in result.get("notes", ()):
            settings.progress(note)

    paths = {name: folder / f"speed_{name}.json" for name in SECTIONS}
    results = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}
    tables = list(report.tables(results))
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
