"""Launch one Metal text on an Apple GPU or, behind a prelude, on an NVIDIA GPU."""

import contextlib
import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any, Literal

import mlx.core as mx

Platform = Literal["metal", "cuda"]
Launcher = Callable[..., list[mx.array]]

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
# A macro cannot tell a threadgroup array, which CUDA calls __shared__, from a pointer to one, which CUDA
# leaves unmarked. The other address spaces are words that CUDA's own headers use.
_POINTER_SPACE = re.compile(r"\b(?:device|constant|thread|threadgroup)\s+(?=[\w\s:<>]*[*&])")
_CONSTANT_VALUE = re.compile(r"\bconstant\s+(?:const\s+|constexpr\s+)*")
_SHARED_ARRAY = re.compile(r"\bthreadgroup\b")

# MLX compiles another kernel for each pattern of inputs with fewer elements than this.
SMALLEST_INPUT = 8

_redirected: Launcher | None = None


def constants(*values: int, dtype: mx.Dtype = mx.int32) -> mx.array:
    """An input made on the host, which costs no launch: sizes or, without values, an absent argument."""
    return mx.array([*map(int, values), *[0] * (SMALLEST_INPUT - len(values))], dtype)


@functools.cache
def read_text(file: str) -> str:
    """A file of metal_kernels/."""
    return resources.files("mlx_triple.metal_kernels").joinpath(file).read_text(encoding="utf-8")


def without_comments(text: str) -> str:
    """Every line keeps its number."""
    return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n") or " ", text)


def to_cuda(text: str) -> str:
    """Metal text with its address spaces in CUDA's spelling. The prelude supplies the rest."""
    text = _POINTER_SPACE.sub("", without_comments(text))
    return _SHARED_ARRAY.sub("__shared__", _CONSTANT_VALUE.sub("constexpr ", text))


@functools.cache
def _gpu() -> Platform | None:
    if mx.metal.is_available():
        return "metal"
    return "cuda" if mx.cuda.is_available() else None


def platform() -> Platform | None:
    """What a launch would run on, or None where MLX computes on the CPU."""
    if _redirected:
        return "metal"
    gpu = _gpu()
    return gpu if gpu and mx.default_device().type == mx.DeviceType.gpu else None


@contextlib.contextmanager
def redirect(launcher: Launcher) -> Iterator[None]:
    """Send every launch to `launcher(kernel, **arguments)`, which stands in for an Apple GPU."""
    global _redirected
    previous, _redirected = _redirected, launcher
    try:
        yield
    finally:
        _redirected = previous


class Kernel:
    """The function body in metal_kernels/`file`.metal, called as a `mx.fast.metal_kernel` is.

    `headers` name files of helpers that precede the body. `part` is defined as a macro before both, so that
    one text can hold passes with different inputs and outputs. Nothing is read or built before first use.
    """

    def __init__(
        self,
        file: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        headers: Sequence[str] = (),
        part: str | None = None,
    ) -> None:
        self.file, self.headers, self.part = file, headers, part
        self.name = f"{file}_{part.lower()}" if part else file
        self.inputs, self.outputs = list(inputs), list(outputs)
        self._cuda_kernels: dict[tuple[mx.Dtype, ...], Any] = {}

    @functools.cached_property
    def source(self) -> str:
        return read_text(f"{self.file}.metal") + "\n"

    @functools.cached_property
    def header(self) -> str:
        switch = [f"#define {self.part} 1"] if self.part else []
        return "".join(f"{text}\n" for text in [*switch, *map(read_text, self.headers)])

    def definition(self, target: Platform) -> dict[str, Any]:
        """The arguments of `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`."""
        source, header = self.source, self.header
        if target == "cuda":
            source, header = to_cuda(source), read_text("prelude.cuh") + to_cuda(header)
        names = {"name": self.name, "input_names": self.inputs, "output_names": self.outputs}
        return {**names, "source": source, "header": header}

    @functools.cached_property
    def _metal(self) -> Any:
        return mx.fast.metal_kernel(**self.definition("metal"))

    def _cuda(self, dtypes: tuple[mx.Dtype, ...]) -> Any:
        # MLX finds a compiled CUDA kernel by its name and template values, so each signature gets a name.
        if dtypes not in self._cuda_kernels:
            definition = self.definition("cuda")
            # MLX names a cache file after the kernel, which leaves no room to spell the types out.
            definition["name"] += f"_{zlib.crc32(repr(dtypes).encode()):08x}"
            self._cuda_kernels[dtypes] = mx.fast.cuda_kernel(**definition)
        return self._cuda_kernels[dtypes]

    def __call__(self, *, inputs: Sequence[mx.array], **arguments: Any) -> list[mx.array]:
        """Launch with inputs, template, grid, threadgroup, output_shapes, output_dtypes and init_value.

        A small input is repeated, at the cost of a copy, so that no shape needs a kernel of its own.
        """
        arguments["inputs"] = [
            x if x.size >= SMALLEST_INPUT else mx.broadcast_to(x, (SMALLEST_INPUT, *x.shape)) for x in inputs
        ]
        return _redirected(self, **arguments) if _redirected else self.on_gpu(**arguments)

    def on_gpu(self, **arguments: Any) -> list[mx.array]:
        if _gpu() == "cuda":
            dtypes = (*(array.dtype for array in arguments["inputs"]), *arguments["output_dtypes"])
            return self._cuda(dtypes)(**arguments)
        return self._metal(**arguments)
