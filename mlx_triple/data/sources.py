"""What `--data` stands for: the files behind its paths, folders, globs and names, and their splits."""

import glob
import logging
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath

from filelock import FileLock

from ..errors import UserError
from . import downloads, folders, format1
from .cache import cache_folder
from .config import DATASETS, dataset_name
from .source_file import Source, extension, format_of
from .split_names import P, divide, is_source_tree

logger = logging.getLogger(__name__)

BUILT_IN = "the built-in text"

_WILDCARD = re.compile(r"[*?[]")
_HUB_METADATA = re.compile(r"(?:dataset_infos?|dataset_dict|state|metadata|config|croissant)\.json$")

Splits = dict[str, list[Source]]


def find_sources(
    entries: Sequence[str | Path],
    encoding: str = "utf-8",
    *,
    scoring: bool = False,
    text_field: str | None = None,
    version: int = 2,
) -> Splits:
    """The files for `train`, and for `valid` where a folder or a name brings its own.

    For `scoring` every file is under `valid`, and an entry with splits gives only its held-out part.
    """
    names = [str(entry) for entry in entries]
    # Every path is checked before the first download starts.
    local = {
        name: _local(name, encoding, scoring, text_field, version) for name in names if not dataset_name(name)
    }
    if not scoring:
        _note_held_out_names([Path(name) for name in local if Path(name).is_file()])
    parts = (local.get(name) or _downloaded(name.removeprefix("hub:"), scoring) for name in names)
    found: dict[str, dict[Path, Source]] = {"train": {}, "valid": {}}
    for splits in parts if names else [{"train": [_built_in()]}]:
        if scoring:
            splits = {"valid": splits.get("valid") or splits["train"]}
        for split, sources in splits.items():
            found[split] |= {
                source.path.resolve(): source._replace(text_field=text_field, version=version)
                for source in sources
            }
    return {split: list(sources.values()) for split, sources in found.items()}


def exists(entry: str) -> bool:
    """Whether an entry of `--data` is a download, a path that is there, or a glob with a match."""
    path = Path(entry).expanduser()
    return bool(entry and (dataset_name(entry) or path.exists() or _matches(path)[1]))


def _built_in() -> Source:
    from pydoc_data.topics import topics

    # Several topics share their text, and a copy of a held-out passage would leak into training.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    content = "\n\n".join(paragraphs).encode() + b"\n"
    path = cache_folder("texts") / f"python-reference-{len(content)}.txt"
    with FileLock(path.with_suffix(".lock")):
        if not path.is_file() or path.read_bytes() != content:
            path.write_bytes(content)
    return Source(BUILT_IN, path, "text")


def _downloaded(name: str, scoring: bool) -> Splits:
    if dataset := downloads.DATASETS.get(name):
        kind = "lines" if dataset.rows_are_lines else "json"
        return {
            split: [Source(f"{name} ({file})", downloads.dataset_file(dataset, file), kind)]
            for split, file in dataset.files.items()
        }
    dataset, part = downloads.hub_dataset(name)
    sizes = _hub_data(name, downloads.dataset_listing(dataset), part)
    splits = _choose(name, sizes, scoring, {})
    downloads.check_room(dataset, {str(file): sizes[file] for files in splits.values() for file in files})
    return {
        split: [Source(f"{name} ({f})", downloads.dataset_file(dataset, str(f)), format_of(f)) for f in files]
        for split, files in splits.items()
    }


def _hub_data(name: str, listing: Mapping[str, int], part: str) -> dict[PurePosixPath, int]:
    """The data files of a Hub data set that `part`, a folder, a file or a glob in it, stands for."""
    sizes = {
        path: size
        for path, size in sorted((PurePosixPath(file), size) for file, size in listing.items())
        if extension(path) in folders.DATA
        and not any(word.startswith(".") for word in path.parts)
        and not (folders.ABOUT_THE_DATA.match(path.name) or _HUB_METADATA.match(path.name))
        and (not part or path.is_relative_to(part) or fnmatchcase(str(path), part))
    }
    # Beside rows, a text is a note about them.
    sizes = {path: size for path, size in sizes.items() if format_of(path) != "text"} or sizes
    if not sizes:
        raise UserError(f"hub:{name} has no text, JSON, CSV or Parquet files")
    # Subsets are often versions of the same text, each in a folder with its own splits.
    subsets = sorted({str(path.parent) for path in sizes if "train" in path.name.lower()})
    if len(subsets) > 1 and not _WILDCARD.search(part):
        raise UserError(
            f"hub:{name} has several subsets: {', '.join(subsets[:50])}; "
            f"name one, as in hub:{name.removesuffix('/' + part)}/{subsets[-1]}"
        )
    return sizes


def _local(entry: str, encoding: str, scoring: bool, text_field: str | None, version: int) -> Splits:
    path = Path(entry).expanduser()
    if not exists(entry):
        what = "no file matches" if _WILDCARD.search(entry) else "no such file or folder:"
        raise UserError(f"{what} {entry} (the named data sets are {', '.join(DATASETS)} and hub:owner/name)")
    if path.is_file():
        return {"train": [Source(str(path), path, format_of(path), encoding)]}
    if path.exists() and not path.is_dir():
        raise UserError(f"{entry} is a pipe or a device, which cannot be read twice; save it to a file")
    is_program = False
    if version == 1:
        splits = format1.choose(path, folders.walk(path, use_gitignore=False)[0], scoring)
    else:
        root, files, ignored = (path, *_in_folder(path)) if path.is_dir() else (*_in_glob(path), [])
        sizes, left = folders.readable(files, encoding, text_field)
        is_program = is_source_tree(sizes)
        left["ignored by git"] = ignored
        left = {reason: [file.relative_to(root) for file in files] for reason, files in left.items()}
        chosen = _choose(entry, {file.relative_to(root): size for file, size in sizes.items()}, scoring, left)
        splits = {split: [root / file for file in files] for split, files in chosen.items()}
    if not any(splits.values()):
        raise UserError(f"{entry} holds no text or rows")

    def source(file: Path) -> Source:
        # JSON among a program's files, such as a lock file or a snapshot, is part of its text.
        is_code = is_program and extension(file) not in folders.DATA
        return Source(str(file), file, "code" if is_code else format_of(file), encoding)

    return {split: list(map(source, files)) for split, files in splits.items()}


def _in_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    files, ignored = folders.walk(folder, use_gitignore=True)
    # A folder of data may ignore all of itself, only to stay out of git.
    return (files, ignored) if files else folders.walk(folder, use_gitignore=False)


def _matches(pattern: Path) -> tuple[Path, list[Path]]:
    """The folder in which a glob begins, whose own name may hold brackets, and what matches there."""
    root = next((parent for parent in pattern.parents if parent.is_dir()), pattern)
    rest = str(pattern.relative_to(root))
    names = glob.glob(rest, root_dir=root, recursive=True) if _WILDCARD.search(rest) else []  # noqa: PTH207
    return root, [root / name for name in names]


def _in_glob(pattern: Path) -> tuple[Path, list[Path]]:
    root, matches = _matches(pattern)
    files = {file for match in matches for file in (_in_folder(match)[0] if match.is_dir() else [match])}
    return root, sorted(file for file in files if file.parent == root or not folders.is_run(file.parent))


def _choose(
    name: str, sizes: Mapping[P, int], scoring: bool, left: Mapping[str, Sequence[PurePath]]
) -> dict[str, list[P]]:
    """The files to train on and to validate, by their names. A notice names the rest, and those `left`."""
    parts = divide(sizes)
    train, valid, test = parts["train"], parts["valid"], parts["test"]
    if scoring:
        splits = {"valid": valid or test or train}
    elif train:
        splits = {"train": train, "valid": valid}
    else:
        splits = {"train": test, "valid": valid} if test else {"train": valid}
        if sizes:
            logger.info(
                "%s has no training split, so its %s split is trained on.",
                name,
                "test" if test else "validation",
            )
    used = {path for paths in splits.values() for path in paths}
    for part, paths in parts.items():
        reason = "in no split" if part == "other" else f"the {part} split"
        left = {**left, reason: [path for path in paths if path not in used]}
    if notice := folders.describe(left):
        logger.info("%s: left out %s.", name, notice)
    return splits


def _note_held_out_names(files: list[Path]) -> None:
    parts = divide({Path(file.name): 1 for file in files})
    if parts["train"] and (held := parts["valid"] + parts["test"]):
        names = folders.describe({"named like held-out data": held})
        logger.info("Training on %s too: a file that is given by name is always trained on.", names)


def empty_error(sources: Sequence[Source]) -> UserError:
    others = f", and so are the other {len(sources) - 1} files" if sources[1:] else ""
    return UserError(f"{sources[0].name} is empty or blank{others}")
