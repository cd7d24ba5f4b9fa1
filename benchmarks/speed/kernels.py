"""Each kernel against the compiled plain path, its outside peers and the memory-bandwidth floor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_triple import ops
from mlx_triple.ops import dispatch, launch
from mlx_triple.ops.selfcheck import normal
from mlx_triple.support.timing import Contender, Job, evaluating, interleave
from mlx_triple.training.loop import DTYPES

from . import peer
from .settings import Rank, Settings, Task

BYTE_KEYS = 259
SLOTS = 8
RIVAL = "gated_delta_update"


class Case(NamedTuple):
    op: str
    shape: str
    batch: int
    length: int
    inputs: Callable[[], list[mx.array]]  # the differentiable arguments
    call: Callable[..., mx.array]
    state_dim: int | None = None
    awkward: bool = False


def scan_case(op: str, batch: int, length: int, dtype: mx.Dtype, heads: int, size: int) -> Case:
    gates = 2 + SLOTS * (op == "slot_scan")

    def inputs() -> list[mx.array]:
        return [normal((batch, length, heads, 4 * size + gates), 0, dtype), normal((heads, gates), 1, dtype)]

    def call(x: mx.array, gate_bias: mx.array) -> mx.array:
        return getattr(ops, op)(x, gate_bias)[0]

    return Case(op, f"H {heads}, S {size}", batch, length, inputs, call, size)


def rival_case(batch: int, length: int, dtype: mx.Dtype, heads: int = 16, size: int = 128) -> Case:
    """MLX's gated delta rule in the smallest shape that Metal fuses, with about a head for each sequence."""
    shape = (max(1, batch // heads), length, heads)

    def inputs() -> list[mx.array]:
        q, k, v = (normal((*shape, size), seed, dtype) for seed in range(3))
        gates = [mx.sigmoid(normal(shape, seed, dtype)) for seed in (3, 4)]
        return [q, k / mx.linalg.norm(k, axis=-1, keepdims=True), v, *gates]

    def call(*arrays: mx.array) -> mx.array:
        return mx.fast.gated_delta_update(*arrays)[0]

    return Case(RIVAL, f"H {heads}, D {size}", shape[0], length, inputs, call)


def retrieval_case(
    batch: int,
    length: int,
    dtype: mx.Dtype,
    key_count: int | None,
    widths: tuple[int, int] = (64, 128),
    k: int = 8,
) -> Case:
    rows = (key_count,) if key_count else (batch, length)
    ids: dict[str, Any] = {}
    if key_count:
        # Zipf's law, as in text: the commonest id takes an eighth of the entries of a byte vocabulary.
        drawn = ((key_count + 1) ** mx.random.uniform(shape=(batch, length + 1), key=mx.random.key(0))) - 1
        drawn = mx.minimum(drawn.astype(mx.int32), key_count - 1)
        ids = {"key_ids": mx.contiguous(drawn[:, :-1]), "value_ids": mx.contiguous(drawn[:, 1:])}
        mx.eval(ids)

    def inputs() -> list[mx.array]:
        shapes = [(batch, length, widths[0]), (*rows, widths[0]), (*rows, widths[1])]
        return [normal(shape, seed, dtype) for seed, shape in enumerate(shapes)]

    def call(queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        return ops.topk_retrieve(queries, keys, values, k, **ids)[0]

    form = f"{key_count:,} ids" if key_count else "no ids"
    return Case("topk_retrieve", f"{form}, D {widths[0]}, k {k}", batch, length, inputs, call)


def cases(settings: Settings) -> Iterator[Case]:
    dtype = DTYPES[settings.dtype]
    for length in settings.kernel_lengths:
        batch = settings.batch_size(length)
        yield scan_case("triple_scan", batch, length, dtype, 4, 16)
        yield scan_case("triple_scan", batch, length, dtype, 6, 32)
        if mx.metal.is_available():
            yield rival_case(batch, length, dtype)
        yield scan_case("slot_scan", batch, length, dtype, 4, 16)
        yield retrieval_case(batch, length, dtype, BYTE_KEYS)
    awkward = [
        scan_case("triple_scan", 3, 1001, dtype, 5, 24),
        scan_case("triple_scan", 1, 4099, dtype, 1, 7),
        scan_case("triple_scan", 2, 777, dtype, 3, 64),
        scan_case("slot_scan", 3, 1001, dtype, 5, 24),
        retrieval_case(3, 1001, dtype, 6400, (40, 96), 5),
        retrieval_case(2, 777, dtype, None),
    ]
    yield from (case._replace(awkward=True) for case in awkward[: 1 if settings.quick else None])


def make_job(case: Case, path: dispatch.Mode | None, backward: bool) -> Job:
    """The compiled call on fresh inputs. With `backward`, its result and every gradient."""
    arrays = case.inputs()
    with dispatch.force(path):
        result = case.call(*arrays)
        arrays.append(normal(result.shape, 9, result.dtype))
        mx.eval(arrays)

        @mx.compile
        def compiled(arrays: list[mx.array]) -> Any:
            return mx.vjp(case.call, arrays[:-1], arrays[-1:]) if backward else case.call(*arrays[:-1])

        # The path is fixed when the function is traced.
        compiled(arrays)
        if path == "auto" and ops.backend() == "plain":
            raise KernelUnavailable(f"{case.op} fell back to the plain path; see `mlx-triple doctor`")
    return evaluating(compiled, arrays)


class KernelUnavailable(Exception):
    """The dispatcher refused the kernel, so a timing would be the plain path's under another name."""


def _floor_job(case: Case, backward: bool) -> Job:
    """One pass over as many bytes as the op must read and write."""
    arrays = case.inputs()
    given, result = sum(array.nbytes for array in arrays), case.call(*arrays).nbytes
    # Backward reads the inputs again and the result's gradient, and writes the inputs' gradients.
    moved = 3 * given + 2 * result if backward else given + result
    data = mx.ones(moved // 8, mx.float32)
    mx.eval(data)
    return evaluating(mx.negative, data)


def tasks(settings: Settings) -> Iterator[Task]:
    for case in cases(settings):
        rank = Rank.DETAIL
        if case.length in (512, 4096):
            rank = Rank.HEADLINE if case.op in ("triple_scan", RIVAL) else Rank.TARGET
        label = f"{case.op}, {case.shape}, {case.batch} x {case.length}"
        yield Task(rank, label, functools.partial(_measure, case, settings))


def _measure(case: Case, settings: Settings) -> dict[str, list[Any]]:
    rows, notes = [], []
    for backward in (False, True):
        builders = {"floor": functools.partial(_floor_job, case, backward)}
        if case.op != RIVAL:
            builders["plain"] = functools.partial(make_job, case, "plain", backward)
        if launch.platform():
            builders["kernel"] = functools.partial(
                make_job, case, None if case.op == RIVAL else "auto", backward
            )
        if case.op == "triple_scan":
            builders["peer"] = functools.partial(peer.make_job, case.inputs, case.call, backward)
        contenders = {}
        for name, build in builders.items():
            try:
                contenders[name] = Contender(build)
            except (KernelUnavailable, peer.PeerUnavailable) as reason:
                notes.append(str(reason))
        timings = interleave(list(contenders.values()), settings.repeats)
        row = {name: value for name, value in case._asdict().items() if not callable(value)}
        row |= {name: timing._asdict() for name, timing in zip(contenders, timings, strict=True)}
        rows.append({**row, "dtype": settings.dtype, "backward": backward})
    return {"rows": rows, "notes": list(dict.fromkeys(notes))}
