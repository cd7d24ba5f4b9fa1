"""The file behind `train --config`: the flags' names and values, as YAML, TOML or JSON."""

import json
import tomllib
import typing
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from .settings import SECTION_OF, SECTIONS, check_names

PARSERS: dict[str, Any] = {
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
    ".toml": tomllib.loads,
    ".json": json.loads,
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
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the config file {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise UserError(f"the config file {path} must map names of settings to values")
    names = [str(name).replace("-", "_") for name in values or {}]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{twice[0]} is set twice in {path}")
    values = dict(zip(names, (values or {}).values(), strict=True))
    check_names({name: None for name in values if name != "out"}, f" in {path}")
    return {name: value if name == "out" else _as_meant(name, value, path) for name, value in values.items()}


def _as_meant(name: str, value: Any, path: Path) -> Any:
    """Undo two surprises of YAML, to which `3e-4` is text and `off` is false."""
    hint = typing.get_type_hints(SECTIONS[SECTION_OF[name]])[name]
    kinds = (hint, *typing.get_args(hint))
    if float in kinds and isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    if "off" in kinds and value is False:
        return "off"
    return value
