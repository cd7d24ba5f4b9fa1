"""Compare an op's kernels with its plain path on this machine, and remember the verdict."""

import contextlib
import hashlib
import json
import math
import platform
import shutil
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from ..support.paths import cache_dir
from . import launch

Variant = tuple[Hashable, ...]

# Errors are relative to an array's largest value. The bounds leave room for the plain path's own rounding:
# its matrix products may use TF32, which keeps 10 bits. A wrong kernel is off by far more.
TOLERANCE = 1e-2
HALF_TOLERANCE = 4e-2
# An array that is zero in exact arithmetic holds only rounding noise, which must not count as its scale.
SMALLEST_SCALE = 1e-3

RECORDS = "kernel-checks"


class Probe(NamedTuple):
    """One call of an op: `call(implementation, *arrays)` returns a tree of arrays."""

    name: str
    call: Callable[..., Any]
    arrays: Sequence[mx.array]
    backward: bool = True


OPS: dict[str, "FusedOp"] = {}


@dataclass(frozen=True, eq=False)
class FusedOp:
    """An op's two implementations, which take the same arguments, and the calls that compare them.

    A variant is the values that fix every template value of the kernels, such as (dtype, state size).
    `probes(*variant)` are small calls that between them launch every pass. `workload()` is a call of the
    `typical` variant at training size, which `doctor` times.
    """

    name: str
    kernels: Sequence[launch.Kernel]
    fused: Callable[..., Any]
    plain: Callable[..., Any]
    probes: Callable[..., Iterable[Probe]]
    typical: Variant
    workload: Callable[[], Probe]
    supports: Callable[..., bool] = field(default=lambda *variant: True)

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def typical_in(self, dtype: mx.Dtype) -> Variant:
        """The typical variant, for arrays of another type."""
        return tuple(dtype if isinstance(value, mx.Dtype) else value for value in self.typical)


class Verdict(NamedTuple):
    """The worst error found (None if the kernels did not run) and, for a failure, what went wrong."""

    error: float | None
    problem: str | None = None


def normal(shape: Sequence[int], seed: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    """Probe data. It has its own key, so a check never moves the caller's random state."""
    return mx.random.normal(tuple(shape), key=mx.random.key(seed)).astype(dtype)


def _is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.floating)


def outputs_and_gradients(probe: Probe, implementation: Callable[..., Any]) -> list[mx.array]:
    """Every output of the call, then the gradient of each floating-point input. Nothing is evaluated."""

    def flat(arrays: Sequence[mx.array]) -> list[mx.array]:
        leaves = dict(tree_flatten([probe.call(implementation, *arrays)])).values()
        return [leaf for leaf in leaves if leaf is not None]

    if not probe.backward:
        return flat(probe.arrays)

    def loss(floats: dict[str, mx.array]) -> tuple[mx.array, list[mx.array]]:
        outputs = flat([floats.get(str(i), array) for i, array in enumerate(probe.arrays)])
        terms = [(y * normal(y.shape, 1000 + i)).sum() for i, y in enumerate(outputs) if _is_float(y)]
        return mx.stack(terms).sum(), outputs

    floats = {str(i): a for i, a in enumerate(probe.arrays) if isinstance(a, mx.array) and _is_float(a)}
    (_, outputs), gradients = mx.value_and_grad(loss)(floats)
    return [*outputs, *gradients.values()]


def _error(found: mx.array, expected: mx.array) -> float:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return math.inf
    if not _is_float(expected) or not expected.size:
        return 0.0 if mx.array_equal(found, expected) else math.inf
    found, expected = found.astype(mx.float32), expected.astype(mx.float32)
    if not mx.isfinite(found).all():
        return math.inf
    return float(mx.abs(found - expected).max() / mx.maximum(mx.abs(expected).max(), SMALLEST_SCALE))


def compare(op: FusedOp, variant: Variant) -> Verdict:
    """Run the probes both ways. They depend on no caller's array, so this also works during tracing."""
    worst = 0.0
    for probe in op.probes(*variant):
        # Evaluated first and alone: arrays that were part of a failed evaluation cannot be used again.
        expected = outputs_and_gradients(probe, op.plain)
        mx.eval(expected)
        try:
            found = outputs_and_gradients(probe, op.fused)
            mx.eval(found)
        except Exception as failure:
            return Verdict(None, f"failed to compile or launch ({_gist(failure)})")
        errors = map(_error, found, expected) if len(found) == len(expected) else [math.inf]
        error = max(errors)
        halves = any(_is_float(array) and array.itemsize < 4 for array in expected)
        if not error <= (HALF_TOLERANCE if halves else TOLERANCE):
            return Verdict(error, f"disagrees with the plain path (error {error:.2g} in {probe.name})")
        worst = max(worst, error)
    return Verdict(worst)


def _gist(failure: Exception) -> str:
    """The line of a compiler's log that names the first error."""
    lines = str(failure).strip().splitlines() or [type(failure).__name__]
    return next((line for line in lines if "error" in line), lines[0]).strip()[:200]


def _record(op: FusedOp, variant: Variant) -> Path:
    """The file for this chip, OS, MLX version, kernel text, launch code and variant."""
    target = launch.platform() or "metal"
    device = mx.device_info()
    launch_code = getattr(sys.modules.get(op.fused.__module__), "__file__", None)
    facts = [
        [device.get("device_name"), device.get("architecture"), platform.release(), platform.version()],
        [mx.__version__, target, repr(variant)],  # type: ignore[attr-defined]
        [kernel.definition(target) for kernel in op.kernels],
        Path(launch_code).read_bytes() if launch_code else None,
    ]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return cache_dir() / RECORDS / f"{op.name}-{digest}.json"


def check(op: FusedOp, variant: Variant) -> Verdict:
    """The remembered verdict, or a new one. A cache that cannot be read or written only costs time."""
    record = _record(op, variant)
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads(record.read_bytes()))
    verdict = compare(op, variant)
    # A launch can fail for a passing reason, such as memory, so only a comparison is remembered.
    if verdict.error is not None:
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps(verdict._asdict()), encoding="utf-8")
    return verdict


def forget() -> None:
    """Drop every remembered verdict."""
    shutil.rmtree(cache_dir() / RECORDS, ignore_errors=True)
