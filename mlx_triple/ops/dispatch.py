"""Choose between an op's kernels and its plain path."""

import contextlib
import logging
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx

from ..errors import UserError
from . import launch, selfcheck
from .selfcheck import FusedOp, Variant

Backend = Literal["metal", "cuda", "plain"]
Mode = Literal["auto", "plain", "unchecked"]

logger = logging.getLogger(__name__)


@dataclass
class _State:
    mode: Mode | None = None
    passed: set[tuple[FusedOp, Variant]] = field(default_factory=set)
    failed: set[FusedOp] = field(default_factory=set)
    # Ops whose latest call was too large for their kernels.
    oversized: set[FusedOp] = field(default_factory=set)


_state = _State()


def _mode() -> Mode:
    if _state.mode is None:
        chosen = os.environ.get("MLX_TRIPLE_BACKEND") or "auto"
        if chosen not in ("auto", "plain"):
            raise UserError(f"MLX_TRIPLE_BACKEND must be auto or plain; got {chosen!r}")
        _state.mode = "plain" if chosen == "plain" else "auto"
    return _state.mode


@contextlib.contextmanager
def force(mode: Mode | None) -> Iterator[None]:
    """Choose afresh within the block: the plain path, the kernels without their self-check, or as usual.

    None reads the environment again. A function that `mx.compile` has already traced keeps its path.
    """
    global _state
    previous, _state = _state, _State(mode)
    try:
        yield
    finally:
        _state = previous


def backend() -> Backend:
    """What the ops run on: "plain" if any does. Ask after the first step, which checks the kernels."""
    if _mode() == "plain" or _state.failed or _state.oversized:
        return "plain"
    return launch.platform() or "plain"


def choose(op: FusedOp, *variant: Hashable) -> Callable[..., Any]:
    """The implementation to call. A kernel is returned only once it has agreed with the plain path."""
    mode = _mode()
    if mode == "plain" or op in _state.failed or not launch.platform():
        return op.plain
    if not op.supports(*variant):
        _state.oversized.add(op)
        return op.plain
    _state.oversized.discard(op)
    if mode == "auto" and (op, variant) not in _state.passed:
        if problem := selfcheck.check(op, variant).problem:
            _state.failed.add(op)
            logger.warning(
                "The %s kernel %s. This op takes the plain path, which is correct but slower; "
                "`mlx-triple doctor` checks again.",
                op.name,
                problem,
            )
            return op.plain
        _state.passed.add((op, variant))
    return op.fused


def with_plain_gradient(fused: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`fused`, where it has no backward kernel. Both map arrays or None to one array or several."""

    def backward(primals: Any, cotangents: Any, _: Any) -> list[mx.array]:
        def of_arrays(*arrays: mx.array) -> Any:
            given = iter(arrays)
            return plain(*(None if x is None else next(given) for x in primals))

        pulls = [cotangents] if isinstance(cotangents, mx.array) else list(cotangents)
        return mx.vjp(of_arrays, [x for x in primals if x is not None], pulls)[1]

    function = mx.custom_function(fused)
    function.vjp(backward)
    return function
