"""The file behind `train --config`: the flags' names and values, as YAML, TOML or JSON."""

import json
import tomllib
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from .settings import SECTION_OF, SECTIONS, check_names


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """YAML and JSON would keep the last value of a repeated key without a word."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).replace("-", "_")) in values:
            raise ValueError(f"{name} is set twice")
        values[name] = value
    return values


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value)
        return super().construct_mapping(node, deep)


PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": partial(yaml.load, Loader=_YamlLoader),
    ".yml": partial(yaml.load, Loader=_YamlLoader),
    ".toml": tomllib.loads,
    ".json": partial(json.loads, object_pairs_hook=_unique),
}


def read_config_file(path: str | Path) -> dict[str, Any]:
    """The file's settings, which may include `out`. Keys are spelled `seq_len` or `seq-len`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"there is no config file {path}")
    if path.suffix.lower() not in PARSERS:
        raise UserError(f"the name of the config file {path} must end in {', '.join(PARSERS)}")
    try:
        values = PARSERS[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
        if not isinstance(values, dict | None):
            raise ValueError("it must map names of settings to values")
        values = _unique((values or {}).items())
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = (
            "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
        )
        raise UserError(f"cannot read the config file {path}: {cause}") from None
    check_names({name: None for name in values if name != "out"}, f" in {path}")
    return {name: value if name == "out" else _as_meant(name, value) for name, value in values.items()}


def _as_meant(name: str, value: Any) -> Any:
    """Undo two surprises of YAML, to which `3e-4` is text and `off` is false."""
    hint = typing.get_type_hints(SECTIONS[SECTION_OF[name]])[name]
    kinds = (hint, *typing.get_args(hint))
    if float in kinds and isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    if "off" in kinds and value is False:
        return "off"
    return value
