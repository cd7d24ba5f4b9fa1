"""Experiments that can be stopped and continued, and shared between processes.

A table is a function that asks the ledger for each result that it shows. Asking for one that is missing
queues it, so the tables are also the list of work.
"""

import argparse
import hashlib
import json
import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .common import RESULTS, markdown_table, publish_table, save_result

Result = dict[str, Any]
Table = tuple[Sequence[str], list[Sequence[object]]]  # columns and rows

NOT_RUN = "not run"


class Ledger:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.queue: dict[str, Callable[[], Result]] = {}
        self.results = self._read()

    def get(self, experiment: Callable[..., Result], **settings: Any) -> Result | None:
        """The saved result of `experiment(**settings)`, or None if it has yet to run."""
        key = " ".join([experiment.__name__, *(f"{name}={settings[name]}" for name in sorted(settings))])
        if key not in self.results:
            self.queue[key] = lambda: experiment(**settings)
        return self.results.get(key)

    def work(self, wanted: Sequence[str]) -> None:
        """Run what is queued and has all the words of `wanted` in its name, unless another process is."""
        for key, experiment in self.queue.items():
            try:
                with self._lock(key, timeout=0):
                    if all(word in key for word in wanted) and key not in self._read():
                        self._save(key, experiment())
            except Timeout:
                continue
        self.results = self._read()

    def _save(self, key: str, result: Result) -> None:
        print(key, {name: value for name, value in result.items() if not isinstance(value, list)}, flush=True)
        with self._lock("the file", timeout=-1):
            save_result(self.name, {"results": {**self._read(), key: result}}, self.folder)

    def _read(self) -> dict[str, Result]:
        path = self.folder / f"{self.name}.json"
        return json.loads(path.read_text())["results"] if path.exists() else {}

    def _lock(self, what: str, timeout: float) -> FileLock:
        digest = hashlib.sha256(f"{self.folder.resolve()}/{self.name}/{what}".encode()).hexdigest()
        return FileLock(Path(tempfile.gettempdir(), f"mlx-triple-{digest[:16]}.lock"), timeout=timeout)


def cell(results: Iterable[Result | None], field: str, form: str) -> str:
    """A figure, or over several seeds their mean and then each, unless they agree."""
    results = list(results)
    values = [result[field] for result in results if result]
    if not values:
        return NOT_RUN
    mean = format(statistics.fmean(values), form)
    each = [format(result[field], form) if result else NOT_RUN for result in results]
    if len(each) == 1:
        return mean
    return f"{mean} ({'each seed' if set(each) == {mean} else ', '.join(each)})"


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("tables", nargs="*", help="the tables to work on; all by default")
    options.add_argument("--only", nargs="+", default=[], help="run only experiments named by these words")
    options.add_argument("--show", action="store_true", help="run nothing; show the results so far")
    options.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="folder for the results")
    options.add_argument("--publish", action="store_true", help="use benchmarks/results and rewrite the docs")
    return options


def run_tables(
    name: str, page: str, tables: dict[str, Callable[[Ledger], Table]], args: argparse.Namespace
) -> Ledger:
    if unknown := set(args.tables) - tables.keys():
        raise SystemExit(f"no table {', '.join(unknown)}; choose from {', '.join(tables)}")
    ledger = Ledger(name, RESULTS if args.publish else args.out)
    chosen = {title: tables[title] for title in args.tables or tables}
    for table in chosen.values():
        table(ledger)
    if not args.show:
        ledger.work(args.only)
    for title, table in chosen.items():
        if args.publish:
            publish_table(page, title, *table(ledger))
        else:
            print(f"{title}\n{markdown_table(*table(ledger))}\n")
    return ledger
