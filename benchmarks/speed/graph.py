"""Count a computation's GPU launches and memory traffic from its graph, without running it.

MLX's own graph gives the operations and the outcome of `mx.compile`'s fusion. What an operation costs on
a GPU is modelled: the tables below, plus a copy wherever strides make one necessary.
"""

import collections
import contextlib
import functools
import gc
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map
from numpy.lib.stride_tricks import as_strided

from mlx_triple.ops import dispatch, launch

# A CPU build expands these into small operations. On a GPU each is one launch, and this many backward.
FAST_OPS = {"rms_norm": 2, "layer_norm": 3, "rope": 1, "scaled_dot_product_attention": 3, "cross_entropy": 1}
SORT_BLOCK = 2048  # a longer axis is sorted in blocks, then merged in passes of two launches

_RESHAPES = re.compile(r"Reshape|Flatten|Unflatten|Squeeze|ExpandDims")
_VIEWS = re.compile(
    r"Transpose|Slice|Split|Broadcast|AsStrided|View|Copy|StopGradient|Depends|CustomTransforms"
)
_OWN_LAUNCH = re.compile(
    r"Matmul|AddMM|Convolution|Softmax|LogSumExp|Arange|RandomBits|Contiguous|Concatenate|Pad|SliceUpdate"
    r"|Reduce|Sum|Prod|Max|Min|And|Or|ArgReduce|Scan|Cum\w+|Gather\w*|Scatter[\w ]*|(Arg)?(Sort|Partition)"
)
_UNCOUNTED = mx.complex64  # no model uses this type, so it marks the nodes that the counting itself adds

Value = tuple[str, tuple[int, ...], mx.Dtype]  # as mx.export_function describes an array


class Cost(NamedTuple):
    launches: collections.Counter[str]
    bytes_moved: collections.Counter[str]


class Tracer:
    """Stands in for whatever is one launch on a GPU, with a graph node that nothing can fuse."""

    def __init__(self) -> None:
        self._marks: list[tuple[str, int, bool]] = []
        self._fast_ops: dict[str, Any] = {name: getattr(mx.fast, name) for name in FAST_OPS}

    def node(
        self, name: str, launches: int, inputs: Sequence[mx.array], outputs: Any, dense: bool = False
    ) -> list[mx.array]:
        """Arrays of the (shape, type) pairs `outputs`. A `dense` launch copies inputs that are strided."""
        blanks = [mx.broadcast_to(mx.array(0, dtype), tuple(shape)) for shape, dtype in outputs]
        return mx.depends(blanks, [*inputs, self._tag(name, launches, dense)])

    def _tag(self, name: str, launches: int, dense: bool) -> mx.array:
        """An array whose length finds these facts again."""
        self._marks.append((name, launches, dense))
        return mx.broadcast_to(mx.array(0, _UNCOUNTED), (len(self._marks),))

    def _contiguous(self, array: mx.array, **options: Any) -> mx.array:
        return mx.depends([array], [array, self._tag("contiguous", 0, dense=True)])[0]

    def given(self, array: mx.array) -> mx.array:
        """An array of this shape that is already in memory."""
        return self.node("input", 0, [], [(array.shape, array.dtype)])[0]

    def _kernel(self, kernel: launch.Kernel, *, inputs: Any, **arguments: Any) -> list[mx.array]:
        outputs = zip(arguments["output_shapes"], arguments["output_dtypes"], strict=True)
        fills = len(arguments["output_shapes"]) * (arguments.get("init_value") is not None)
        return self.node(kernel.file, 1 + fills, inputs, outputs, dense=True)

    def _fast(self, name: str, original: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def call(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)

            @mx.custom_function
            def fused(*arrays: mx.array) -> mx.array:
                return self.node(name, 1, arrays, [(result.shape, result.dtype)])[0]

            @fused.vjp
            def _(primals: Any, cotangent: mx.array, output: mx.array) -> list[mx.array]:
                primals = [primals] if isinstance(primals, mx.array) else primals
                shapes = [(x.shape, x.dtype) for x in primals]
                return self.node(name, FAST_OPS[name], [*primals, cotangent], shapes)

            return fused(*(x for x in arguments if isinstance(x, mx.array)))

        return call

    @contextlib.contextmanager
    def as_on_a_gpu(self, kernels: bool) -> Iterator[None]:
        stand_ins: dict[str, Any] = {
            name: self._fast(name, original) for name, original in self._fast_ops.items()
        }
        path: dispatch.Mode = "unchecked" if kernels else "plain"
        with launch.redirect(self._kernel), dispatch.force(path), mock.patch.multiple(mx.fast, **stand_ins):
            yield

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Compute real values for a while."""
        with dispatch.force("plain"), mock.patch.multiple(mx.fast, **self._fast_ops):
            yield

    def count(self, build: Callable[[], Any], *, compiled: bool) -> Cost:
        """The cost of the lazy arrays that `build` returns, which may use `mx.compile` and take gradients."""
        dot = io.StringIO()
        mx.export_to_dot(dot, *_arrays(build()))
        fused = sum(map(_is_elementwise, re.findall(r'label ="([^"]+)"', dot.getvalue())))

        # Only the export has shapes, and it cannot describe fusions, custom functions or mx.contiguous.
        outputs: list[mx.array] = []
        recording: list[list[mx.array]] = []  # holds `outputs` while a gradient is being taken
        inline = functools.partialmethod(_inlined, recording)
        transforms: dict[str, Any] = {
            name: _recorded(getattr(mx, name), recording, outputs) for name in ("grad", "value_and_grad")
        }
        mx.disable_compile()
        try:
            with (
                mock.patch.object(mx.custom_function, "__call__", inline),
                mock.patch.multiple(mx, contiguous=self._contiguous, **transforms),
            ):
                outputs += _arrays(build())
        finally:
            mx.enable_compile()
        events: list[dict[str, Any]] = []
        mx.export_function(events.append, lambda _: outputs, mx.array(0))
        walk = _Walk(self._marks, events, compiled)
        walk.cost.launches["elementwise"] = fused
        return Cost(+walk.cost.launches, +walk.cost.bytes_moved)


def _recorded(transform: Any, recording: list[list[mx.array]], gradients: list[mx.array]) -> Any:
    def transformed(*arguments: Any, **options: Any) -> Any:
        def call(*inputs: Any, **named: Any) -> Any:
            recording.append(gradients)
            try:
                return transform(*arguments, **options)(*inputs, **named)
            finally:
                recording.pop()

        return call

    return transformed


def _inlined(function: Any, recording: list[list[mx.array]], *arguments: Any, **options: Any) -> Any:
    """Call a custom function's own code, and add what its backward pass computes to those being recorded.

    Autodiff goes round it, by a detour through complex numbers that the count leaves out.
    """
    forward, backward = (part for part in gc.get_referents(function) if not isinstance(part, type))
    primals = tree_map(lambda x: mx.stop_gradient(x) if isinstance(x, mx.array) else x, arguments)
    outputs = forward(*primals, **options)
    if not recording:
        return outputs
    found = backward(primals[0] if len(primals) == 1 else primals, outputs, outputs, **options)
    recording[-1] += filter(_is_float, _arrays(found))
    detour = sum(x.astype(_UNCOUNTED).sum() for x in filter(_is_float, _arrays(arguments)))
    return tree_map(lambda y: (y.astype(_UNCOUNTED) + detour).astype(y.dtype) if _is_float(y) else y, outputs)


def _is_float(value: Any) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def _arrays(tree: Any) -> list[mx.array]:
    return [leaf for leaf in dict(tree_flatten([tree])).values() if isinstance(leaf, mx.array)]


def _is_elementwise(name: str) -> bool:
    return not any(pattern.fullmatch(name) for pattern in (_RESHAPES, _VIEWS, _OWN_LAUNCH))


def _dense(shape: Sequence[int]) -> np.ndarray:
    """A row-major layout with no memory behind it. It is sliced and transposed, and never read."""
    return as_strided(np.empty(1, np.int8), shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))])


class _Walk:
    """Follows every array's strides through the graph, adding up launches and bytes."""

    def __init__(
        self, marks: list[tuple[str, int, bool]], events: list[dict[str, Any]], compiled: bool
    ) -> None:
        self.cost = Cost(collections.Counter(), collections.Counter())
        self._marks = marks
        self._layouts: dict[str, np.ndarray] = {}
        steps = [event for event in events if event["type"] == "primitive"]
        # Fusion keeps a value in registers if it is made and used by elementwise operations alone.
        made: set[str] = set()
        stored = []
        for step in steps:
            counted = all(value[2] != _UNCOUNTED for value in step["inputs"] + step["outputs"])
            if compiled and counted and _is_elementwise(step["name"]):
                made.add(step["outputs"][0][0])
            else:
                stored.append(step["inputs"])
        stored += [event["outputs"] for event in events if event["type"] == "outputs"]
        self._in_registers = made - {value[0] for values in stored for value in values}
        for step in steps:
            self._step(step["name"], step["inputs"], step["outputs"], step["arguments"])

    def _layout(self, value: Value) -> np.ndarray:
        return self._layouts[value[0]] if value[0] in self._layouts else _dense(value[1])

    def _bytes(self, *values: Value) -> int:
        total = 0
        for value in values:
            layout = self._layout(value)
            distinct = math.prod(n for n, stride in zip(layout.shape, layout.strides, strict=True) if stride)
            total += 0 if value[0] in self._in_registers else distinct * value[2].size
        return total

    def _add(self, name: str, launches: int, moved: int) -> None:
        self.cost.launches[name] += launches
        self.cost.bytes_moved[name] += moved

    def _copy(self, value: Value) -> None:
        self._add("strided copy", 1, self._bytes(value) + math.prod(value[1]) * value[2].size)

    def _step(self, name: str, inputs: list[Value], outputs: list[Value], arguments: list[Any]) -> None:
        if name == "Depends" and inputs[-1][2] == _UNCOUNTED:
            name, launches, dense = self._marks[inputs[-1][1][0] - 1]
            inputs = inputs[len(outputs) : -1]
            for value in inputs:
                if dense and not self._layout(value).flags.c_contiguous:
                    self._copy(value)
            self._add(name, launches, self._bytes(*inputs, *outputs) if launches else 0)
        elif any(value[2] == _UNCOUNTED for value in inputs + outputs):
            pass
        elif _VIEWS.fullmatch(name):
            views = self._views(name, inputs, outputs, arguments)
            self._layouts.update(zip((value[0] for value in outputs), views, strict=True))
        elif _RESHAPES.fullmatch(name):
            try:
                self._layouts[outputs[0][0]] = self._layout(inputs[0]).reshape(outputs[0][1], copy=False)
            except ValueError:
                self._copy(inputs[0])
        elif name == "SliceUpdate":
            self._add(name, 1, 2 * self._bytes(inputs[1]))
        elif name.startswith("Gather"):
            self._add("Gather", 1, self._bytes(*inputs[1:]) + 2 * self._bytes(*outputs))
        elif name.endswith(("Sort", "Partition")):
            merges = math.ceil(math.log2(max(1, inputs[0][1][arguments[-1]] / SORT_BLOCK)))
            self._add(
                "Sort", 2 + 2 * merges if merges else 1, (1 + 2 * merges) * self._bytes(*inputs, *outputs)
            )
        elif _is_elementwise(name):
            self._add("elementwise", 0, self._bytes(*inputs, *outputs))
        else:
            launches = (
                len(inputs) if name == "Concatenate" else 2 if name.startswith(("Pad", "Scatter")) else 1
            )
            self._add(name, launches, self._bytes(*inputs, *outputs))

    def _views(self, name: str, inputs: list[Value], outputs: list[Value], arguments: list[Any]) -> Any:
        source = self._layout(inputs[0])
        if name == "Transpose":
            return [source.transpose(arguments[0])]
        if name == "Slice":
            return [as_strided(source, outputs[0][1], np.multiply(source.strides, arguments[2]).tolist())]
        if name == "Split":
            return np.split(source, arguments[0], axis=arguments[1])
        if name == "Broadcast":
            return [np.broadcast_to(source, outputs[0][1])]
        if name == "AsStrided":
            return [as_strided(source, outputs[0][1], arguments[1])]
        pairs = zip(inputs, outputs, strict=False)
        return [self._layout(old) if old[1] == new[1] else _dense(new[1]) for old, new in pairs]
