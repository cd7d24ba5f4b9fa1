"""The Metal text that MLX generates for a launch, which a CPU build prints while it exports a function."""

import functools
import os
import re
import tempfile
from typing import NamedTuple

import mlx.core as mx

from mlx_triple.ops.launch import without_comments

_KERNEL = re.compile(
    r"```\n(?P<header>.*?)(?:template <(?P<template>[^\n]*)>\n)?"
    r"\[\[kernel\]\] void custom_kernel\w+\(\n(?P<parameters>.*?\]\])\) \{\n(?P<body>.*)\n\}\n"
    r"(?:\ntemplate \[\[host_name[^\n]*<(?P<values>[^<>\n]*)>;\n)?\s*```",
    re.DOTALL,
)
_PARAMETER = re.compile(r"\s*(.*) (\w+) \[\[(\w+).*")


class KernelError(Exception):
    """A kernel would not compile, or would misbehave, on a real GPU."""


class Parameter(NamedTuple):
    type: str
    name: str
    attribute: str


class Generated(NamedTuple):
    """MLX's text, in parts and without comments. `template` holds (kind, name, value)."""

    name: str
    header: str
    template: tuple[tuple[str, str, str], ...]
    parameters: tuple[Parameter, ...]
    body: str

    def as_template(self):
        """The kernel as MLX declares it, and the name of its instance."""
        if not self.template:
            return self._function("static"), "kernel_body"
        declared = ", ".join(f"{kind} {name}" for kind, name, _ in self.template)
        values = ", ".join(value for _, _, value in self.template)
        return self._function(f"template <{declared}> static"), f"kernel_body<{values}>"

    def as_opencl(self):
        """The kernel with its template values filled in, because an OpenCL kernel cannot be a template."""
        values = " ".join(
            f"using {name} = {value};" if kind == "typename" else f"constexpr {kind} {name} = {value};"
            for kind, name, value in self.template
        )
        return self._function("__kernel", values)

    def _function(self, prefix, values=""):
        """Compilers report lines of the original files."""
        signature = ", ".join(f"{parameter.type} {parameter.name}" for parameter in self.parameters)
        return (
            f'#include "metal_stdlib.h"\n#line 1 "{self.name} header"\n{self.header}\n'
            f'{prefix} void kernel_body({signature}) {{ {values}\n#line 1 "{self.name}"\n{self.body}\n}}\n'
        )


def generate(definition, inputs, template, output_dtypes):
    """The text for `mx.fast.metal_kernel(**definition)` called with these arguments."""
    frozen = tuple(
        (key, tuple(value) if isinstance(value, list) else value) for key, value in definition.items()
    )
    # MLX's text depends on an input's type, on whether it is a scalar and on whether it has 8 elements.
    kinds = tuple((x.dtype, (min(x.size, 8) // 8 * 7 + 1,) if x.ndim else ()) for x in inputs)
    # The types keep True apart from 1.
    typed = tuple((name, type(value), value) for name, value in template or ())
    return _generate(frozen, kinds, typed, tuple(output_dtypes))


@functools.cache
def _generate(definition, kinds, template, output_dtypes):
    definition = dict(definition)

    def launch(*inputs):
        return mx.fast.metal_kernel(**definition)(
            inputs=inputs,
            template=[(name, value) for name, _, value in template] or None,
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
            output_shapes=[(1,)] * len(output_dtypes),
            output_dtypes=output_dtypes,
            verbose=True,
        )

    inputs = [mx.zeros(shape, dtype) for dtype, shape in kinds]
    parts = _KERNEL.search(_printed(lambda: mx.export_function(lambda _: None, launch, *inputs)))
    declared = [item.split() for item in parts["template"].split(", ")] if parts["template"] else []
    values = parts["values"].split(", ") if parts["values"] else []
    return Generated(
        definition["name"],
        without_comments(parts["header"]),
        tuple((kind, name, value) for (kind, name), value in zip(declared, values, strict=True)),
        tuple(Parameter(*_PARAMETER.match(line).groups()) for line in parts["parameters"].splitlines()),
        without_comments(parts["body"]),
    )


def _printed(action):
    """What C++ code writes to standard output during `action`."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            action()
        finally:
            os.dup2(original, 1)
            os.close(original)
        file.seek(0)
        return file.read().decode()
