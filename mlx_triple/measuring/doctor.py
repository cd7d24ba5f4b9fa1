"""What this machine runs on, and whether each kernel works here and how fast."""

import functools
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

import mlx.core as mx
from mlx.utils import tree_flatten

from ..ops import dispatch, launch, selfcheck
from ..ops.selfcheck import FusedOp, Probe
from ..support import blas, timing

REPEATS = 3

_BLAS_ADVICE = (
    "MLX could not be pointed at OpenBLAS, and its own BLAS is 20 to 70 times slower. "
    "Try: pip install --force-reinstall scipy-openblas32"
)


@dataclass
class KernelReport:
    """Errors are relative to the plain path. Times are of one forward and backward pass of `workload`."""

    name: str
    workload: str
    status: Literal["ok", "failed", "no GPU"]
    plain_ms: float
    kernel_ms: float | None = None
    speedup: float | None = None
    error: float | None = None
    bfloat16_error: float | None = None
    problem: str | None = None


@dataclass
class Report:
    device: str
    backend: str
    blas: str
    versions: dict[str, str]
    kernels: list[KernelReport]
    advice: list[str]


def examine() -> Report:
    """Check every kernel afresh. Remembered verdicts are dropped, so that later runs check again too."""
    backend = dispatch.backend()
    selfcheck.forget()
    kernels = [_examine_op(op) for _, op in sorted(selfcheck.OPS.items())]
    advice = [
        f"The {k.name} kernel {k.problem}. A model that needs it trains correctly on the slower plain path."
        for k in kernels
        if k.problem
    ]
    if launch.platform():
        if backend == "plain":
            advice.append("MLX_TRIPLE_BACKEND=plain keeps models off the kernels.")
    else:
        if blas.preload() == "missing":
            advice.append(_BLAS_ADVICE)
        if shutil.which("nvidia-smi"):
            advice.append("There is an NVIDIA driver, but MLX is not using a GPU. See docs/install.md.")
    return Report(
        device=f"{mx.device_info().get('device_name', platform.machine())} ({mx.default_device().type.name})",
        backend="plain" if any(k.problem for k in kernels) else backend,
        blas=blas.preload(),
        versions={
            **{name: metadata.version(name) for name in ("mlx-triple", "mlx", "mlx-lm")},
            "python": platform.python_version(),
            "os": platform.platform(terse=True),
        },
        kernels=kernels,
        advice=advice,
    )


def _examine_op(op: FusedOp) -> KernelReport:
    work = op.workload()
    # One call evaluates the inputs, those in the probe's closure too, so that making them is not timed.
    mx.eval(work.call(op.plain, *work.arrays))
    report = functools.partial(KernelReport, op.name, work.name)
    if not launch.platform():
        return report("no GPU", _milliseconds(work, [op.plain])[0])

    full, half = selfcheck.check(op, op.typical), selfcheck.check(op, op.typical_in(mx.bfloat16))
    problem = full.problem or half.problem
    times = _milliseconds(work, [op.plain] if problem else [op.plain, op.fused])
    if problem:
        return report("failed", times[0], error=full.error, bfloat16_error=half.error, problem=problem)
    return report("ok", times[0], times[1], times[0] / times[1], full.error, half.error)


def _milliseconds(work: Probe, paths: list[Callable[..., Any]]) -> list[float]:
    """The median time on each path of a forward pass and, if the probe has one, a backward pass."""

    def job(path: Callable[..., Any]) -> timing.Job:
        def loss(arrays: list[mx.array]) -> mx.array:
            output = next(iter(dict(tree_flatten([work.call(path, *arrays)])).values()))
            return output.square().sum()

        # Compiled, as in training, except on a CPU, where that would take most of the command's time.
        timed = mx.grad(loss) if work.backward else loss
        return timing.evaluating(mx.compile(timed) if launch.platform() else timed, list(work.arrays))

    contenders = [timing.Contender(functools.partial(job, path)) for path in paths]
    return [1000 * result.median for result in timing.interleave(contenders, REPEATS)]
