"""Reject text that Apple's compiler would, and launches past Apple's or NVIDIA's limits."""

import functools
import math
import re
from pathlib import Path

import mlx.core as mx

from . import toolchain
from .generated import KernelError

MAX_BUFFERS = 31
# A pipeline's own limit falls from 1,024 as it uses more registers.
MAX_THREADS = 256
MAX_CUDA_GROUPS = 65535

_OPENCL = (
    *("-x", "cl", "-cl-std=clc++2021", "-cl-no-stdinc", "-fsyntax-only", "-target", "spir64"),
    *(
        "-Xclang",
        "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space,+__cl_clang_non_portable_kernel_param_types",
    ),
    *("-cl-single-precision-constant", "-Werror=return-type"),
    # C++ for OpenCL is C++17, and Metal 3 is C++14.
    *("-Werror=pre-c++17-compat-pedantic", "-Werror=c++20-extensions"),
)
_FORBIDDEN = {
    r"\bdouble\b|\blong\s+long\b": "Metal has no double and no long long",
    r"(?<![\w\])])\s*\[[&=\w\s,]*\]\s*[({]": "Metal 3.1 has no lambdas",
    r"\b(?:goto|new|delete|virtual|throw|register)\b": "Metal lacks this part of C++",
    r"\b(?:kernel|vertex|fragment)\b": "Metal reserves this word",
}
_NUMBERS = r"(?:u?(?:int|short|char|long)|float|half|bfloat|bool)(?:[234]|\d+_t)?|size_t"
_SPACES = {"device", "constant", "thread", "threadgroup"}
# MLX says `using namespace metal`, so a global with one of these names is ambiguous or a redefinition.
_METAL_NAMES = (
    "access|all|any|array|atomic|cross|distance|filter|fract|length|matrix|mix|normalize|reflect|rotate"
    "|round|sampler|saturate|sign|simd|smoothstep|step|transpose|trunc|vec"
)
# On CUDA the body is compiled inside MLX's namespace, where these would hide ours.
_CUDA_NAMES = "AlignedVector|Shape|Strides|WARP_SIZE|cg|is_aligned|load_vector|store_vector"
_GLOBAL = re.compile(r"^(?:struct|#define) (\w+)|^(?:\w[\w:<>, ]*[ *&])(\w+)(?:\(| =)", re.MULTILINE)
_STRUCT = re.compile(r"\b(?:struct|class)\s+\w+[^;{()]*\{")
_MEMBER_FUNCTION = re.compile(r"([^;{}=]*(?:operator[^(]*)?\([^;{}]*\)([^;{}()]*))\{")


@functools.cache
def _taken_names():
    folder = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    preamble = "".join((folder / name).read_text("utf-8") for name in ("utils.h", "defines.h", "bf16.h"))
    return _globals(preamble) | set(f"{_METAL_NAMES}|{_CUDA_NAMES}".split("|"))


def _globals(text):
    return {first or second for first, second in _GLOBAL.findall(text)}


def _member_functions(text):
    """Each definition's head, and the qualifiers that follow its parameters."""
    for struct in _STRUCT.finditer(text):
        depth, members = 1, ""
        for letter in text[struct.end() :]:
            depth -= letter == "}"
            if not depth:
                break
            members += letter if depth == 1 else ""
            depth += letter == "{"
        # A constructor's qualifiers come before its initialisers.
        yield from _MEMBER_FUNCTION.findall(re.sub(r"(\)[\w\s]*):[^{;]*", r"\1", members))


def _broken_rules(generated):
    text = generated.header + generated.body
    for pattern, rule in _FORBIDDEN.items():
        for found in re.finditer(pattern, re.sub(r"\s+\[(?=\w)", "[", text)):
            yield f"{rule}: {found[0].strip()}"
    for name in sorted(_globals(generated.header) & _taken_names()):
        yield f"MLX or Metal already defines {name}"
    # OpenCL would put these in its generic address space, which Metal does not have.
    for head, qualifiers in _member_functions(text):
        if "static" not in head.split() and not _SPACES & set(qualifiers.split()):
            yield f"a member function needs an address space: {head.strip()}"
    types = [name for kind, name, _ in generated.template if kind == "typename"]
    for part, names in ((generated.body, types), (generated.header, [])):
        names = "|".join([_NUMBERS, *names, *re.findall(r"(?:typename|struct) (\w+)", generated.header)])
        for found in re.finditer(rf"((?:\w+\s+)*)\b(?:{names})(?:<[\w\s,]*>)?((?:\s+\w+)*?)\s*\(?[*&]", part):
            words = found[2].split()
            if set(words) <= {"const", *_SPACES} and not _SPACES & {*found[1].split(), *words}:
                yield f"a pointer or reference needs an address space: {found[0].strip()}"


@functools.cache
def check_text(generated):
    problems = list(_broken_rules(generated))
    if (buffers := sum(p.attribute == "buffer" for p in generated.parameters)) > MAX_BUFFERS:
        problems.append(f"{buffers} buffers are more than Apple's {MAX_BUFFERS}")
    if problems:
        raise KernelError("\n".join(problems))
    toolchain.build(generated.as_opencl(), *_OPENCL)


def check_geometry(grid, threadgroup):
    if min(*grid, *threadgroup) < 1 or max(grid) >= 2**31:
        raise KernelError(f"the grid {grid} is empty or too large")
    if math.prod(threadgroup) > MAX_THREADS:
        raise KernelError(f"the group {threadgroup} has more than {MAX_THREADS} threads")
    if any(threads % size for threads, size in zip(grid, threadgroup, strict=True)):
        raise KernelError(f"the grid {grid} is no multiple of the group {threadgroup}: Metal and CUDA differ")
    if max(grid[1] // threadgroup[1], grid[2] // threadgroup[2]) > MAX_CUDA_GROUPS:
        raise KernelError(f"the grid {grid} has more than CUDA's {MAX_CUDA_GROUPS} groups in y or z")
