"""List the launches that a call makes, without running them."""

from typing import NamedTuple

import mlx.core as mx

from mlx_triple.ops import launch, selfcheck


class Launch(NamedTuple):
    """All that a compiler sees of a launch, but for which inputs are small."""

    kernel: launch.Kernel
    template: tuple
    input_dtypes: tuple
    output_dtypes: tuple

    @classmethod
    def of(cls, kernel, *, inputs, output_dtypes, template=None, **_):
        return cls(kernel, tuple(template or ()), tuple(x.dtype for x in inputs), tuple(output_dtypes))


def launches(op, variant):
    """The distinct launches of the op's self-check."""
    seen = []

    def record(kernel, **arguments):
        seen.append(Launch.of(kernel, **arguments))
        return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))

    with launch.redirect(record):
        for probe in op.probes(*variant):
            selfcheck.outputs_and_gradients(probe, op.fused)
    return list(dict.fromkeys(seen))
