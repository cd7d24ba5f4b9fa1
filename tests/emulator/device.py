"""An Apple GPU for tests: launches are checked, compiled by clang and run by runtime.cpp."""

import contextlib
import functools
import itertools
import math
import platform
import re
import subprocess
import tempfile

import mlx.core as mx
import numpy as np

from . import dialect, toolchain
from .generated import KernelError, generate

# Small launches are dominated by the compiler and large ones by the run.
OPTIMISE_ABOVE_BYTES = 1 << 20
# An output this small may be a placeholder for a pass that does not use it. It is still poisoned.
PLACEHOLDER_SIZE = 1

_SANITIZERS = ("-x", "c++", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_RUNTIME = ("-x", "c++", "-std=c++17", "-O2", "-fno-pie")
_KERNEL = (
    *_SANITIZERS,
    *("-std=c++14", "-shared", "-fPIC", "-nostdlib", "-w", "-fno-exceptions", "-fvisibility=hidden"),
    # memory.h checks bounds and alignment itself, and an unused pointer may point anywhere.
    *("-fno-sanitize=pointer-overflow,alignment,null,object-size,vptr,function", "-fno-strict-aliasing"),
    *("-ftrivial-auto-var-init=pattern", "-Xclang", "-cl-single-precision-constant", "-fno-unroll-loops"),
    *("-fsanitize-address-outline-instrumentation", "-mllvm", "-asan-opt-same-temp=0"),
    *("-mllvm", "-asan-memory-access-callback-prefix=emulator_"),
    *(["-mf16c"] if platform.machine() == "x86_64" else []),
)
_ATTRIBUTES = {
    "thread_position_in_grid": "at->group[{0}] * at->group_size[{0}] + at->position[{0}]",
    "thread_position_in_threadgroup": "at->position[{0}]",
    "threadgroup_position_in_grid": "at->group[{0}]",
    "threadgroups_per_grid": "at->grid[{0}] / at->group_size[{0}]",
    "threads_per_grid": "at->grid[{0}]",
    "threads_per_threadgroup": "at->group_size[{0}]",
    "thread_index_in_threadgroup": "at->index",
    "thread_index_in_simdgroup": "at->index % 32",
    "simdgroup_index_in_threadgroup": "at->index / 32",
    "simdgroups_per_threadgroup": "(at->group_size[0] * at->group_size[1] * at->group_size[2] + 31) / 32",
    "threads_per_simdgroup": "32",
}
_VARIABLE = r"(\w+)\s*((?:\[[^\]]*\]\s*)*)"
_THREADGROUP = re.compile(rf"\bthreadgroup\s+(\w+(?:<[^;]*?>)?)\s+({_VARIABLE}(?:,\s*{_VARIABLE})*);")
_UNROLL = re.compile(r'^[ \t]*#pragma (?:clang loop )?unroll.*|_Pragma\("[^"]*unroll[^"]*"\)', re.MULTILINE)


def _share_variables(body):
    """Turn each threadgroup variable into a reference to memory that the runtime watches."""
    numbers = itertools.count()

    def declare(found):
        item, lines = found[1], "\n" * found[0].count("\n")
        return lines + "".join(
            f"using {name}_type = {item}{' '.join(extents.split())}; auto& {name} = *({name}_type*)"
            f'emulator_shared({next(numbers)}, "{name}", sizeof({name}_type), sizeof({item}));'
            for name, extents in re.findall(_VARIABLE, found[2])
        )

    return _THREADGROUP.sub(declare, body)


def _argument(index, parameter):
    if parameter.attribute == "buffer":
        pointer = f"({parameter.type.replace('&', '*')})buffers[{index}]"
        return f"*{pointer}" if "&" in parameter.type else pointer
    if parameter.attribute not in _ATTRIBUTES:
        raise KernelError(f"the emulator and the CUDA prelude have no {parameter.attribute}")
    value = _ATTRIBUTES[parameter.attribute]
    return f"uint3({', '.join(map(value.format, range(3)))})" if parameter.type == "uint3" else value


@functools.cache
def _program(generated):
    # Small and large inputs differ only for the dialect check, so they share a binary.
    parameters = [p._replace(type=p.type.replace("constant", "device")) for p in generated.parameters]
    text, name = generated._replace(
        parameters=parameters, body=_share_variables(generated.body)
    ).as_template()
    arguments = ", ".join(itertools.starmap(_argument, enumerate(parameters)))
    return _UNROLL.sub("", text) + (
        'extern "C" __attribute__((visibility("default")))\n'
        f"void emulator_entry(void** buffers, const emulator::Place* at) {{ {name}({arguments}); }}\n"
    )


def _runtime():
    """The runtime links the sanitizers but is not instrumented. Old ones crash in a relocatable program."""
    text = (
        '#pragma clang attribute push ([[clang::no_sanitize("address", "undefined")]], apply_to=function)\n'
        '#include "runtime.cpp"\n#pragma clang attribute pop\n'
    )
    return toolchain.build(text, *_RUNTIME, *_SANITIZERS, "-no-pie", "-rdynamic", "-ldl")


def _bytes(array):
    return np.array(mx.contiguous(mx.stop_gradient(array).reshape(-1)).view(mx.uint8)).tobytes()


def _blank(size, dtype, init_value):
    """An output before the launch. The poison is a NaN, or an integer that is no index and no -1."""
    if init_value is not None:
        return _bytes(mx.full(size, init_value, dtype))
    return (b"\xff" if mx.issubdtype(dtype, mx.floating) else b"\xa5") * (size * dtype.size)


class Emulator:
    """Stands in for `mx.fast.metal_kernel`. Launches run at once, so `mx.compile` must be off."""

    def __init__(self):
        self._process = None

    def close(self):
        """Stop the runtime, and return what it reported."""
        process, self._process = self._process, None
        if process is None:
            return ""
        process.kill()
        process.communicate()
        with self._log:
            self._log.seek(0)
            return self._log.read().decode() or f"the launch hung or crashed (status {process.returncode})"

    def launch(self, kernel, **arguments):
        """The launcher for `mlx_triple.ops.launch.redirect`."""
        return self.metal_kernel(**kernel.definition("metal"))(**arguments)

    def metal_kernel(self, **definition):
        return functools.partial(self._run, definition)

    def _run(
        self,
        definition,
        *,
        inputs,
        grid,
        threadgroup,
        output_shapes,
        output_dtypes,
        template=None,
        init_value=None,
    ):
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        generated = generate(definition, inputs, template, output_dtypes)
        dialect.check_geometry(grid, threadgroup)
        dialect.check_text(generated)

        buffers = {}
        for name, x in zip(definition["input_names"], inputs, strict=True):
            if not x.size:
                raise KernelError(f"the input {name} is empty, so Metal has no buffer to bind")
            buffers[f"{name}_shape"] = (np.array(x.shape, np.int32).tobytes(), 4, "i")
            buffers[name] = (_bytes(x), x.itemsize, "i")
        outputs = list(zip(definition["output_names"], output_shapes, output_dtypes, strict=True))
        for name, shape, dtype in outputs:
            size = math.prod(shape)
            role = "w" if init_value is None and size > PLACEHOLDER_SIZE else "p"
            buffers[name] = (_blank(size, dtype, init_value), dtype.size, role)
        bound = {p.name: buffers[p.name] for p in generated.parameters if p.attribute == "buffer"}

        large = sum(len(data) for data, _, _ in bound.values()) > OPTIMISE_ABOVE_BYTES
        library = toolchain.build(_program(generated), *_KERNEL, "-O1" if large else "-O0")
        request = [f"{library}\t{' '.join(map(str, (*grid, *threadgroup, len(bound))))}\n".encode()]
        for name, (data, itemsize, role) in bound.items():
            request += [f"{name} {len(data)} {itemsize} {role}".encode(), data]
        results = self._exchange(generated.name, request, [len(bound[name][0]) for name, _, _ in outputs])
        return [
            mx.array(np.frombuffer(data, np.uint8)).view(dtype).reshape(shape)
            for data, (_, shape, dtype) in zip(results, outputs, strict=True)
        ]

    def _exchange(self, name, request, sizes):
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            pipe = subprocess.PIPE
            self._process = subprocess.Popen([_runtime()], stdin=pipe, stdout=pipe, stderr=self._log)
        # A runtime that stops reading has left its reason in the log.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.writelines(request)
            self._process.stdin.flush()
        *results, end = [self._process.stdout.read(size) for size in (*sizes, 1)]
        if not end:
            raise KernelError(f"{name}: {self.close()[:2000]}")
        return results
