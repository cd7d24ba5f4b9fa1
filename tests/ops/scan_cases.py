"""Build a call of either scan, run it, and compare every output and gradient with the float64 loop."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_triple import ops
from mlx_triple.ops.scan_naive import scan_loop

# Relative to an array's largest value. A 16-bit y or dx also gets the half unit that its one rounding costs.
TOLERANCE = 2e-5
ROUNDING = {mx.float32: 0.0, mx.bfloat16: 2.0**-8, mx.float16: 2.0**-11}
# Inputs and cotangents are of order one, so an array this small is zero but for rounding.
SMALLEST_SCALE = 0.1


def as_numpy(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


@dataclass
class Case:
    x: np.ndarray
    bias: np.ndarray | None
    state: list | None
    mask: np.ndarray | None
    slots: int | None
    dtype: mx.Dtype = mx.float32

    @property
    def gates(self):
        return 2 + (self.slots or 0)

    @property
    def size(self):
        return (self.x.shape[-1] - self.gates) // 4

    @property
    def state_shapes(self):
        batch, _, heads, _ = self.x.shape
        memories = [(self.slots, self.size)] * 2 if self.slots else [(self.size, self.size)]
        return [(batch, heads, *shape) for shape in [(self.size,), *memories]]

    def arrays(self):
        """x, then whichever of the bias and the state are given."""
        rest = [*([] if self.bias is None else [self.bias]), *(self.state or [])]
        return [mx.array(self.x).astype(self.dtype), *map(mx.array, rest)]

    def call(self, x, *rest):
        bias, state = (None, rest) if self.bias is None else (rest[0], rest[1:])
        arguments = (x, bias, state or None, None if self.mask is None else mx.array(self.mask))
        y, final = ops.slot_scan(*arguments, slots=self.slots) if self.slots else ops.triple_scan(*arguments)
        return [y, *final]

    def run(self):
        return self.call(*self.arrays())


def make_case(size, slots, tokens, *, batch=2, heads=3, dtype=mx.float32, bias=True, state=True, seed=0):
    """The bias makes gates slow, so that what a chunk gets wrong reaches the next."""
    rng = np.random.default_rng(seed)
    gates = 2 + (slots or 0)
    x = rng.standard_normal((batch, tokens, heads, 4 * size + gates), np.float32)
    case = Case(
        x, 2 + rng.standard_normal((heads, gates), np.float32) if bias else None, None, None, slots, dtype
    )
    if state:
        case.state = [rng.standard_normal(shape, np.float32) for shape in case.state_shapes]
    return case


def assert_close(name, found, expected, tolerance=TOLERANCE, smallest_scale=SMALLEST_SCALE):
    assert found.shape == expected.shape, name
    bound = tolerance * max(np.abs(expected).max(), smallest_scale) + ROUNDING[found.dtype] * np.abs(expected)
    error = np.abs(as_numpy(found) - expected)
    assert (error <= bound).all(), f"{name} is off by {(error / bound).max():.3g} times the tolerance"


def reference(case):
    """The loop's outputs, random cotangents for them, and the loop's gradients."""
    batch, tokens, heads, _ = case.x.shape
    outputs, backward = scan_loop(
        as_numpy(case.arrays()[0]),
        np.zeros((heads, case.gates)) if case.bias is None else case.bias.astype(np.float64),
        [part.astype(np.float64) for part in case.state or map(np.zeros, case.state_shapes)],
        np.ones((batch, tokens), bool) if case.mask is None else case.mask,
        case.slots,
    )
    rng = np.random.default_rng(1)
    cotangents = [mx.array(rng.standard_normal(part.shape, np.float32)) for part in outputs]
    cotangents[0] = cotangents[0].astype(case.dtype)
    return outputs, cotangents, backward([as_numpy(part) for part in cotangents])


def check(case, known=None, **bounds):
    """Returns the outputs and the gradients, once they have matched the loop's."""
    expected, cotangents, (dx, dbias, *dstate) = known or reference(case)
    arrays = case.arrays()
    outputs, gradients = mx.vjp(case.call, arrays, cotangents)

    assert [part.dtype for part in outputs] == [part.dtype for part in cotangents]
    assert [(part.dtype, part.shape) for part in gradients] == [(part.dtype, part.shape) for part in arrays]
    for index, (found, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_close(f"output {index}", found, wanted, **bounds)

    # Each part of x has its own scale, so that a small gradient cannot hide behind a large one.
    size = case.size
    edges = [0, size, 2 * size, 3 * size, 4 * size, 4 * size + 1, 4 * size + 2, dx.shape[-1]]
    for index, name in enumerate(["a", "b", "l", "r", "lambda", "gamma", "slots"][: 7 if case.slots else 6]):
        part = slice(edges[index], edges[index + 1])
        assert_close(f"d{name}", gradients[0][..., part], dx[..., part], **bounds)
    others = [*([] if case.bias is None else [dbias]), *(dstate if case.state else [])]
    for index, (found, wanted) in enumerate(zip(gradients[1:], others, strict=True), 1):
        assert_close(f"gradient {index}", found, wanted, **bounds)
    return outputs, gradients
