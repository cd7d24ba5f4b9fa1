"""Checks the values of a settings dataclass against its annotations."""

import functools
import math
import typing
from collections.abc import Callable, Collection
from typing import Any, Literal

from ..errors import UserError

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)
# Far past any real setting, and small enough that arithmetic on settings cannot overflow.
LARGEST = 10**15
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def check_fields(settings: Any, may_be_zero: Collection[str] = (), signed: Collection[str] = ()) -> None:
    """Check each scalar field's type or choices. Numbers must be finite, and positive unless named."""
    for name, hint in _hints(type(settings)).items():
        value, options = getattr(settings, name), typing.get_args(hint)
        if typing.get_origin(hint) is Literal:
            if value not in options:
                raise UserError(f"unknown {name} {value!r}; choose from {', '.join(options)}")
            continue
        if type(None) in options:
            if value is None:
                continue
            hint = options[0]
        if hint not in _KINDS:
            continue
        fits = isinstance(value, (int, float) if hint is float else hint)
        if not fits or isinstance(value, bool) != (hint is bool):
            raise UserError(f"{name} must be {_KINDS[hint]}, not {value!r}")
        if hint in (int, float):
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{name} must be finite, not {value}")
            if abs(value) > LARGEST:
                raise UserError(f"{name} must be at most {LARGEST:.0e}")
            if name not in signed and (value < 0 or (value == 0 and name not in may_be_zero)):
                raise UserError(
                    f"{name} must be {'0 or more' if name in may_be_zero else 'above 0'}, not {value}"
                )
