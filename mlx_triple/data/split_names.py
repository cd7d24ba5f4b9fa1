"""The splits that files' names stand for, as in `Stories-valid.txt`, `val_data.jsonl` or `dev/a.txt`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import TypeVar

from .source_file import COMPRESSIONS, ROW_FORMATS, extension

P = TypeVar("P", bound=PurePath)

_VALID = ("val", "valid", "validation")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys((*_VALID, "validate", "dev", "devel", "development", "eval", "evaluation"), "valid"),
    **dict.fromkeys(("heldout", "holdout"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = ("of", "data", "dataset", "set", "split", "part", "shard", "corpus", "text")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+")
_JOINED = re.compile(r"(?<=held)[-_ ]out|(?<=hold)[-_ ]out|(?<=[a-z])(?:set|data)(?![a-z])", re.I)
_CORPORA = (".txt", ".text", ".raw", ".tokens", *ROW_FORMATS)
_HASH = re.compile(r"\b[0-9a-f]{8,}\b")
_CODE = (
    ".c .cc .cjs .clj .cpp .cs .css .cu .cuh .dart .erl .ex .go .h .hpp .hs .ipynb .java .jl .js .jsx .kt "
    ".lua .m .metal .mjs .ml .mm .php .pl .py .pyi .r .rb .rs .scala .sh .sql .swift .ts .tsx .vue .zig"
)
CODE = frozenset(_CODE.split())


def is_source_tree(sizes: Mapping[P, int]) -> bool:
    """Whether most of the files' bytes are source code."""
    return 2 * sum(size for path, size in sizes.items() if extension(path) in CODE) > sum(sizes.values())


def divide(sizes: Mapping[P, int]) -> dict[str, list[P]]:
    """Files, by their paths inside a folder, as `train`, `valid`, `test` and any `other` that is in no split.

    Where names set nothing apart, all are `train`.
    """
    names = {name for path in sizes for name in _names(path)}
    splits_by_rest = defaultdict(set)
    for split, rest, _ in map(_parse, names):
        splits_by_rest[rest].add(split)
    # Such a word is common in titles, so it counts alone, if another name differs in that word only, or if
    # every name opens with one, as in `train_big` and `valid_small`.
    openings = {_SPLITS.get("".join(_WORD.findall(name)[:1]).lower()) for name in names}
    all_open_so = "train" in openings and None not in openings
    named = {
        name: split
        for name, (split, rest, is_plain) in zip(names, map(_parse, names), strict=True)
        if split and (not rest or is_plain or all_open_so or len(splits_by_rest[rest]) > 1)
    }
    parts: dict[str, list[P]] = {"train": [], "valid": [], "test": [], "other": []}
    for path in sizes:
        parts[next((named[name] for name in _names(path) if name in named), "other")].append(path)
    # A program's `test` folder is no split, but a corpus of code may come in splits.
    is_program = is_source_tree(sizes) and (
        not parts["train"] or any(extension(path) in CODE for path in parts["other"])
    )
    # Nor is `evaluation.md` one, among many other pages.
    in_splits = parts["train"] + parts["valid"] + parts["test"]
    is_manual = len(parts["other"]) > len(in_splits) and not any(extension(p) in _CORPORA for p in in_splits)
    if is_program or is_manual or not (parts["valid"] or parts["test"]):
        return {"train": list(sizes), "valid": [], "test": [], "other": []}
    return parts if parts["train"] else parts | {"train": parts["other"], "other": []}


def _names(path: PurePath) -> Iterator[str]:
    """The path's folders, then its name without extensions, unless that is a program such as `train.py`."""
    yield from path.parts[:-1]
    if extension(path) not in CODE:
        name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
        yield name.name if name.suffix[1:].lower() in _SPLITS else name.stem


def _parse(name: str) -> tuple[str | None, tuple[str, ...], bool]:
    """A name's split, its other words, and whether it ends in a word that can only mean validation."""
    name = _JOINED.sub(lambda match: "out" if match[0].lower().endswith("out") else "", _HASH.sub("", name))
    words = [word for word in map(str.lower, _WORD.findall(name)) if word not in _FILLERS]
    for index in reversed(range(len(words))):
        if words[index] in _SPLITS:
            return _SPLITS[words[index]], (*words[:index], *words[index + 1 :]), words[-1] in _VALID
    return None, tuple(words), False
