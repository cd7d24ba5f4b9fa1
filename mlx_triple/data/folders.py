"""The files of a folder that are text or rows, and why the others are not."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from pathspec import GitIgnoreSpec

from ..errors import UserError
from .json_rows import holds_rows
from .rows import FIELDS
from .source_file import PLAIN_TEXT, ROW_FORMATS, Source, extension, text_blocks
from .split_names import is_source_tree

CHARACTERS_PROBED = 1 << 15
NAMES_LISTED = 8

ABOUT_THE_DATA = re.compile(r"(?:readme|licen[cs]e)(?:\.\w+)?$", re.I)
# Files with these extensions are meant as data, so one that cannot be read is an error and never passed over.
DATA = (*PLAIN_TEXT, *ROW_FORMATS)

Rules = list[tuple[Path, GitIgnoreSpec]]  # each .gitignore's folder and content, outermost first


def walk(folder: Path, use_gitignore: bool) -> tuple[list[Path], list[Path]]:
    """The visible files below `folder`, in order, and the files and folders that git ignores there."""

    def fail(error: OSError) -> None:
        raise error

    files, ignored, seen = [], [], set()
    rules_in: dict[Path, Rules] = {}
    outer, real_folder = _outer_rules(folder) if use_gitignore else [], folder.resolve()
    for here, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        parent = Path(here)
        # A link may lead back to a folder already read, and `--data .` has the runs' own logs below it.
        if (real := parent.resolve()) in seen or (parent != folder and is_run(parent)):
            folders.clear()
            continue
        seen.add(real)
        rules = rules_in.pop(parent, []) + (_rules(parent) if use_gitignore else [])
        entries = [(name, True) for name in sorted(folders)] + [(name, False) for name in names]
        folders.clear()
        for name, is_folder in entries:
            if name.startswith(".") or (not is_folder and ABOUT_THE_DATA.match(name)):
                continue
            path = parent / name
            verdict = _ignores(rules, path, is_folder)
            # Repositories ignore their data too, so rules from above the folder never hide data.
            if verdict is None and outer and not is_folder and extension(path) not in DATA:
                verdict = _ignores(outer, real_folder / path.relative_to(folder), False)
            if verdict:
                ignored.append(path)
            elif is_folder:
                folders.append(name)
                rules_in[path] = rules
            else:
                files.append(path)
    return sorted(files), sorted(ignored)


def is_run(folder: Path) -> bool:
    has_logs = (folder / "settings.json").exists() and (folder / "metrics.jsonl").exists()
    return has_logs or (folder / "model.safetensors").exists()


def _rules(folder: Path) -> Rules:
    if not (path := folder / ".gitignore").is_file():
        return []
    patterns: list[Any] = []
    for line in path.read_text("utf-8-sig", "surrogateescape").splitlines():
        with suppress(ValueError, re.error):  # git also passes over a pattern that it cannot read
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return [(folder, GitIgnoreSpec(patterns))]


def _outer_rules(folder: Path) -> Rules:
    """Those of the repository around `folder`, unless they ignore it whole."""
    folder = folder.resolve()
    rules: Rules = []
    for parent in (folder, *folder.parents):
        rules = (_rules(parent) if parent != folder else []) + rules
        if (parent / ".git").exists():
            return [] if _ignores(rules, folder, True) else rules
    return []


def _ignores(rules: Rules, path: Path, is_folder: bool) -> bool | None:
    """What the nearest rule that names `path` says, if any does."""
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return None


def readable(
    files: Iterable[Path], encoding: str, text_field: str | None
) -> tuple[dict[Path, int], dict[str, list[Path]]]:
    """The sizes of the files that are text or rows, and the other files by the reason."""
    sizes: dict[Path, int] = {}
    left: dict[str, list[Path]] = {f"not {encoding} text": [], "not rows": [], "tables beside the text": []}
    not_text, not_rows, beside = left.values()
    for file in files:
        kind = extension(file)
        if kind in DATA and kind != ".json":
            sizes[file] = file.stat().st_size
        elif (start := _start(file, encoding)) is None:
            not_text.append(file)
        elif kind == ".json" and not holds_rows(start, more=len(start) >= CHARACTERS_PROBED - 1):
            not_rows.append(file)
        else:
            sizes[file] = file.stat().st_size
    # Among code, or among larger texts, a table is an index or a fixture unless its fields say otherwise.
    tables = [file for file in sizes if extension(file) in (".json", ".csv", ".tsv")]
    if is_source_tree(sizes):
        beside += tables
    elif 2 * sum(sizes[file] for file in tables) < sum(sizes.values()):
        names = "|".join(map(re.escape, [text_field] if text_field else FIELDS))
        field = re.compile(rf'(?:^|[",;|\t]) *(?:{names}) *(?:[",;|\t]|$)', re.I | re.M)
        beside += [file for file in tables if not field.search((_start(file, encoding) or "")[:1024])]
    for file in beside:
        del sizes[file]
    return sizes, left


def _start(path: Path, encoding: str) -> str | None:
    """How a file's text begins, if it is text."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            return next(text_blocks(Source("", path, "text", encoding), file, CHARACTERS_PROBED), "")
    except UserError:
        return None


def describe(left: Mapping[str, Sequence[PurePath]]) -> str:
    """Files and the reasons for leaving them out: by name if they are few, and else by extension."""
    parts = []
    for reason, paths in left.items():
        if len(paths) > NAMES_LISTED:
            kinds = Counter(path.suffix.lower() or "with no extension" for path in paths).most_common()
            parts.append(f"{', '.join(f'{count:,} {kind}' for kind, count in kinds)} ({reason})")
        elif paths:
            parts.append(f"{', '.join(map(str, paths))} ({reason})")
    return "; ".join(parts)
