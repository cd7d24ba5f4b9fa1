"""List the launches that a call makes."""

import collections
import contextlib
from typing import NamedTuple
from unittest import mock

import mlx.core as mx

from mlx_triple.ops import launch, selfcheck


class Launch(NamedTuple):
    """All that a compiler sees of a launch."""

    kernel: launch.Kernel
    template: tuple
    input_dtypes: tuple
    output_dtypes: tuple
    small_inputs: tuple = ()

    @classmethod
    def of(cls, kernel, *, inputs, output_dtypes, template=None, **_):
        small = tuple(index for index, x in enumerate(inputs) if x.size < 8)
        return cls(kernel, tuple(template or ()), tuple(x.dtype for x in inputs), tuple(output_dtypes), small)


@contextlib.contextmanager
def watching():
    """Counts of the launches that reach the device: those of the self-check, and all others."""
    checked, used = collections.Counter(), collections.Counter()
    counting, compare = [used], selfcheck.compare
    device = launch._redirected or launch.Kernel.on_gpu

    def record(kernel, **arguments):
        counting[-1][Launch.of(kernel, **arguments)] += 1
        return device(kernel, **arguments)

    def recorded_compare(*arguments):
        counting.append(checked)
        verdict = compare(*arguments)
        counting.pop()
        return verdict

    hook = (
        launch.redirect(record) if launch._redirected else mock.patch.object(launch.Kernel, "on_gpu", record)
    )
    with hook, mock.patch.object(selfcheck, "compare", recorded_compare):
        yield checked, used


def by_file(counts):
    return dict(
        sum((collections.Counter({k.kernel.file: n}) for k, n in counts.items()), collections.Counter())
    )


def launches(op, variant):
    """The distinct launches of the op's self-check, which are not run."""
    seen = []

    def record(kernel, **arguments):
        seen.append(Launch.of(kernel, **arguments))
        return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))

    with launch.redirect(record):
        for probe in op.probes(*variant):
            selfcheck.outputs_and_gradients(probe, op.fused)
    return list(dict.fromkeys(seen))
