"""Compile the CUDA form of the kernels for sm_90, which needs no GPU.

`python -m tests.emulator.nvrtc` prints the registers, spills and shared memory of every pass.
"""

import ctypes
import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlx_triple.ops import launch, selfcheck

from . import recorder, toolchain
from .generated import KernelError

# A CPU build of MLX cannot generate CUDA, so this file follows the signatures that its CUDA build writes.
# These are the headers that MLX's own preamble brings in.
PREAMBLE = "".join(
    f"#include <{header}>\n"
    for header in ("cuda_bf16.h", "cuda_fp16.h", "cuda/std/array", "cooperative_groups.h")
)
_TYPES = {
    mx.bool_: "bool",
    mx.float32: "float",
    mx.float16: "__half",
    mx.bfloat16: "__nv_bfloat16",
    **{getattr(mx, f"{u}int{bits}"): f"{u}int{bits}_t" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_USAGE = re.compile(
    r"properties for \w*?pass_(\d+)_\w*\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    r".*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?",
    re.DOTALL,
)


class Usage(NamedTuple):
    """A stack frame holds spills and any array that is indexed at run time."""

    stack_bytes: int
    spill_bytes: int
    registers: int
    shared_bytes: int


@functools.cache
def toolkit():
    """The folder into which pip put NVRTC and CUDA's headers, or None."""
    spec = importlib.util.find_spec("nvidia")
    folders = (
        [folder for root in spec.submodule_search_locations for folder in Path(root).glob("cu*")]
        if spec
        else []
    )
    needed = ("lib/libnvrtc.so.*", "include/cuda_bf16.h", "include/cccl")
    return next((folder for folder in folders if all(any(folder.glob(name)) for name in needed)), None)


def _constant(name, value):
    if isinstance(value, mx.Dtype):
        return f"using {name} = {_TYPES[value]};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _function(number, call):
    """One pass, in a namespace of its own: a program holds many, because parsing the preamble is slow."""
    kernel = call.kernel
    definition = kernel.definition("cuda")
    header = definition["header"].removeprefix(launch.read_text("prelude.cuh"))
    parameters = [
        *(f"const {_TYPES[t]}* {name}" for name, t in zip(kernel.inputs, call.input_dtypes, strict=True)),
        *(f"{_TYPES[t]}* {name}" for name, t in zip(kernel.outputs, call.output_dtypes, strict=True)),
    ]
    constants = " ".join(_constant(*item) for item in call.template)
    macros = re.findall(r"#define (\w+)", header + definition["source"])
    return (
        f'namespace scope_{number} {{\n#line 1 "{kernel.name} header"\n{header}\n'
        f"__global__ void pass_{number}_({', '.join(parameters)}) {{ {constants}\n"
        f'#line 1 "{kernel.name}"\n{definition["source"]}}}\n}}\n'
    ) + "".join(f"#undef {macro}\n" for macro in macros)


def _compile(text, options):
    """The compiler's log, which reports each function's resources."""
    # NVRTC opens its built-ins by name, which works only once they are loaded.
    ctypes.CDLL(str(next(toolkit().glob("lib/libnvrtc-builtins.so.*"))))
    library = ctypes.CDLL(str(next(toolkit().glob("lib/libnvrtc.so.*"))))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    failed = library.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise KernelError(log.value.decode())
    return log.value


def compile_launches(calls):
    """The `Usage` of each `recorder.Launch`."""
    text = PREAMBLE + launch.read_text("prelude.cuh") + "".join(map(_function, range(len(calls)), calls))
    options = [
        *("--gpu-architecture=sm_90", "--device-as-default-execution-space", "--ptxas-options=-v"),
        # Metal reads 0.5 as a float and CUDA as a slow double. A cached build would report nothing.
        *("--ptxas-options=--warn-on-double-precision-use", "--diag-suppress=177,550", "--no-cache"),
        *(f"--include-path={toolkit() / folder}" for folder in ("include", "include/cccl")),
    ]
    log = toolchain.cached(
        (text, options), lambda path: path.write_bytes(_compile(text, options))
    ).read_text()
    if "double precision" in log:
        raise KernelError("a kernel computes in double precision on CUDA: give every literal an f")
    usage = {int(number): Usage(*(int(n or 0) for n in rest)) for number, *rest in _USAGE.findall(log)}
    return [usage[number] for number in range(len(calls))]


if __name__ == "__main__":
    passes = [call for op in selfcheck.OPS.values() for call in recorder.launches(op, op.typical)]
    print(f"{'pass':32}", *(f"{field:>13}" for field in Usage._fields))
    for each, used in zip(passes, compile_launches(passes), strict=True):
        print(f"{each.kernel.name:32}", *(f"{count:13}" for count in used))
