"""What the benchmarks share: the corpora, the hardware's name, result files and the docs' tables."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"


def data_dir() -> Path:
    if not os.environ.get("MLX_TRIPLE_DATA"):
        sys.exit("Set MLX_TRIPLE_DATA to the folder of corpora described in docs/development.md.")
    return Path(os.environ["MLX_TRIPLE_DATA"])


def hardware() -> str:
    if mx.default_device() == mx.gpu:
        device = str(mx.device_info()["device_name"])
    elif sys.platform == "darwin":
        device = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    else:
        named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        device = f"{named[1] if named else platform.machine()} CPU, {os.cpu_count()} cores"
    return f"{device}, {platform.system()}, MLX {mx.__version__}"


def save_result(name: str, result: dict[str, Any], folder: Path = RESULTS) -> Path:
    """Write `folder/name.json`, stamped with the hardware."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.json"
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps({**result, "hardware": hardware()}, indent=1) + "\n")
    return draft.replace(path)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] + ["---:"] * (len(columns) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish_table(page: str, name: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rewrite the table between `<!-- name -->` and `<!-- /name -->` in `docs/page`, and print it."""
    table = markdown_table(columns, rows)
    print(f"{name}\n{table}\n")
    path = DOCS / page
    before, start, rest = path.read_text().partition(f"<!-- {name} -->")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not end:
        sys.exit(f"docs/{page} has no place for the table {name}")
    path.write_text(f"{before}{start}\n{table}\n{end}{after}")
