"""What `--data` stands for: the files behind its paths, folders and names, and their splits."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ..errors import UserError
from ..support.paths import cache_dir
from . import downloads
from .config import DATASETS, dataset_name

logger = logging.getLogger(__name__)

BUILT_IN = "the built-in text"

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
# In a folder, a plain .json file is more often metadata than rows.
_IN_FOLDERS = re.compile(
    r"\.(?:(?:txt|text|md|rst|raw|tokens|jsonl|ndjson)(?:\.gz)?|json\.gz|parquet)$", re.I
)
_ABOUT_THE_DATA = re.compile(r"(?:readme|licen[cs]e)(?:\.\w+)?$", re.I)
# train.jsonl, train-00000-of-00002.parquet, wiki.train.raw, or a folder named train
_SPLIT = re.compile(r"(?:\w+\.)?(train|val|test)(?:(?<=val)id(?:ation)?)?(?:[-_]\d[^.]*)?(?:\.|$)", re.I)


class Source(NamedTuple):
    name: str  # for messages and fingerprints
    path: Path
    format: str  # text, jsonl, parquet, or lines: a Parquet file whose rows are the lines of one text
    encoding: str = "utf-8"
    text_field: str | None = None
    version: int = 2  # see `DataConfig.version`

    @property
    def reading(self) -> list[str | int | None]:
        """Everything but the file's content that decides which documents it gives."""
        return [self.format, self.encoding, self.text_field, self.version]

    @property
    def gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"


def find_sources(
    entries: Sequence[str | Path],
    encoding: str = "utf-8",
    *,
    scoring: bool = False,
    text_field: str | None = None,
    version: int = 2,
) -> dict[str, list[Source]]:
    """The files for `train`, and for `valid` where a folder or a name brings its own.

    For `scoring` every file is under `valid`, and an entry with splits gives only its held-out part.
    """
    found: dict[str, list[Source]] = {"train": [], "valid": []}
    # Every path is checked before the first download starts.
    local = {
        entry: _local(str(entry), encoding, scoring) for entry in entries if not dataset_name(str(entry))
    }
    parts = (local.get(entry) or _named(str(entry).removeprefix("hub:")) for entry in entries)
    for splits in parts if entries else [{"train": [_built_in()]}]:
        if scoring:
            splits = {"valid": splits.get("valid") or splits["train"]}
        for split, sources in splits.items():
            found[split] += [source._replace(text_field=text_field, version=version) for source in sources]
    return {split: list({s.path.resolve(): s for s in sources}.values()) for split, sources in found.items()}


def _built_in() -> Source:
    from pydoc_data.topics import topics

    # Several topics share their text, and a copy of a held-out passage would leak into training.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    content = "\n\n".join(paragraphs).encode() + b"\n"
    path = cache_dir() / f"python-reference-{len(content)}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file() or path.read_bytes() != content:
            path.write_bytes(content)
    return Source(BUILT_IN, path, "text")


def _named(name: str) -> dict[str, list[Source]]:
    dataset = downloads.DATASETS[name]
    found = {}
    for split, file in dataset.files.items():
        kind = "lines" if dataset.rows_are_lines else _format(Path(file))
        found[split] = [Source(f"{name} ({file})", downloads.dataset_file(dataset, split), kind)]
    return found


def _local(entry: str, encoding: str, scoring: bool) -> dict[str, list[Source]]:
    path = Path(entry).expanduser()
    if not entry or not path.exists():
        raise UserError(f"no such file or folder: {entry} (the named data sets are {', '.join(DATASETS)})")
    if not path.is_dir() and not path.is_file():
        raise UserError(f"{entry} is a pipe or a device, which cannot be read twice; save it to a file")
    splits = _folder(path, scoring) if path.is_dir() else {"train": [path]}
    return {
        split: [Source(str(file), file, _format(file), encoding) for file in files]
        for split, files in splits.items()
    }


def _format(path: Path) -> str:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")


def _folder(folder: Path, scoring: bool) -> dict[str, list[Path]]:
    files = _visible_files(folder)
    by_split = defaultdict(list)
    for file in files:
        if _IN_FOLDERS.search(file.name):
            named = next(filter(None, map(_SPLIT.match, file.relative_to(folder).parts)), None)
            by_split[named[1].lower() if named else ""].append(file)
    if not by_split:
        raise UserError(f"{folder} holds no .txt, .md, .jsonl or .parquet files; name other files one by one")
    if scoring and len(by_split.keys() & {"train", "val", "test"}) > 1:
        splits = {"valid": by_split["val"] or by_split["test"]}
    elif "train" in by_split and by_split.keys() & {"val", "test"}:
        splits = {"train": by_split["train"], "valid": by_split["val"]}
    else:
        splits = {"train": sorted(file for group in by_split.values() for file in group)}
    if left := sorted(set(files).difference(*splits.values())):
        names = ", ".join(str(file.relative_to(folder)) for file in left[:3])
        logger.info("%s: left out %s%s", folder, names, f" and {len(left) - 3} more" if left[3:] else "")
    return splits


def _visible_files(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        # A link may lead back to a folder already read, and `--data .` has the runs' own logs below it.
        is_run = "model.safetensors" in names or {"settings.json", "metrics.jsonl"} <= set(names)
        if (real := Path(parent).resolve()) in seen or (is_run and Path(parent) != folder):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [Path(parent, n) for n in names if not n.startswith(".") and not _ABOUT_THE_DATA.match(n)]
    return sorted(files)


def empty_error(sources: Sequence[Source]) -> UserError:
    others = f", and so are the other {len(sources) - 1} files" if sources[1:] else ""
    return UserError(f"{sources[0].name} is empty or blank{others}")
