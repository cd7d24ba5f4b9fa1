"""Launch the passes of the phrase lookup that follow its search. Arguments are as in lookup_plain.py."""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .launch import Kernel, constants
from .lookup_plain import BUCKETS, LONGEST, NEVER, SCORER_RATE, SCORER_UNITS, chance
from .norm import Maybe
from .phrase import extend_history

LANES = 32
GROUP = 128
# Positions whose weight gradients one threadgroup adds up.
SPAN = 16

_MATCHES = ["positions", "lengths", "following"]
_SCORER = ["from_match", "from_rank", "from_counts", "from_network", "to_weight"]
_WEIGHED = ["sizes", "settings", "buckets", "log_probs", "of_hidden", *_MATCHES, "evidence", *_SCORER]
_SPREAD = ["sizes", "log_probs", "following"]

ADVANCE = Kernel(
    "phrase_state",
    ["sizes", *_MATCHES, "tokens", "history", "best"],
    [f"new_{name}" for name in (*_MATCHES, "history", "best")],
    part="ADVANCE",
)
EVIDENCE = Kernel(
    "phrase_state",
    ["sizes", "log_probs", "tokens", "lengths", "expected", "surprises"],
    ["evidence", "new_surprises"],
    part="EVIDENCE",
)
WEIGH, LOSS, LOSS_BACK = (
    Kernel("phrase_weigh", [*_WEIGHED, *inputs], outputs, ["phrase_weigh.h"], part)
    for part, inputs, outputs in (
        ("WEIGH", [], ["log_weights"]),
        ("LOSS", ["targets"], ["mixed", "alone"]),
        ("LOSS_BACK", ["targets", "d_mixed", "d_alone"], ["pulls", "parts", "d_of_hidden"]),
    )
)
MIX = Kernel("phrase_spread", [*_SPREAD, "log_weights", "temps"], ["out"], part="MIX")
GRADIENT = Kernel("phrase_spread", [*_SPREAD, "targets", "pulls"], ["out"], part="GRADIENT")

Outputs = Sequence[tuple[Sequence[int], mx.Dtype]]


def _launch(
    kernel: Kernel, inputs: Sequence[mx.array], outputs: Outputs, groups: int, group: int, **template: Any
) -> list[mx.array]:
    shapes, dtypes = zip(*outputs, strict=True)
    return kernel(
        inputs=inputs,
        template=list(template.items()),
        grid=(groups * group, 1, 1),
        threadgroup=(group, 1, 1),
        output_shapes=list(shapes),
        output_dtypes=list(dtypes),
    )


def advance(
    found: Sequence[mx.array], tokens: mx.array, history: Maybe, best: Maybe
) -> tuple[list[mx.array], Maybe, mx.array]:
    batch, time, k = found[0].shape
    # A longer call leaves the history to MLX, which skips it if nothing reads it.
    width = history.shape[1] if history is not None and time == 1 else 0
    shifted = [tokens, history] if history is not None and width else [constants()] * 2
    sizes = constants(batch, time, k, width, best is not None)
    shapes = [found[0].shape] * 3 + [(batch, width) if width else (1,), (batch, 1, 3)]
    inputs = [sizes, *found, *shifted, constants() if best is None else best]
    groups = -(-batch * max(time * k, width) // GROUP)
    *matches, after, best = _launch(ADVANCE, inputs, [(shape, mx.int32) for shape in shapes], groups, GROUP)
    if history is not None:
        history = after if width else extend_history(history, tokens)
    return matches, history, best


def evidence(
    log_probs: mx.array, tokens: mx.array, lengths: mx.array, expected: Maybe, surprises: Maybe
) -> tuple[mx.array, mx.array, mx.array]:
    batch, time, vocab_size = log_probs.shape
    state = [part.astype(mx.float32) for part in (expected, surprises) if part is not None]
    sizes = constants(time, vocab_size, lengths.shape[2], bool(state))
    inputs = [sizes, log_probs, tokens, lengths, *(state or [constants(dtype=mx.float32)] * 2)]
    outputs = [(lengths.shape, mx.float32), ((batch, LONGEST - 1, 1), mx.float32)]
    found, surprises = _launch(EVIDENCE, inputs, outputs, batch * time, LANES, LONGEST=LONGEST)
    return found, mx.contiguous(log_probs[:, -1]), surprises


def _weighing(kernel: Kernel, arrays: Sequence[mx.array], outputs: Outputs, span: int = 1) -> list[mx.array]:
    log_probs, of_hidden, positions, *_, from_rank = arrays[:8]
    k, vocab_size = len(from_rank), log_probs.shape[-1]
    sizes = constants(positions.size // k, positions.shape[-1] // k, vocab_size)
    settings = mx.array([SCORER_RATE, NEVER, chance(vocab_size), *[0.0] * 5])
    template = {"T": of_hidden.dtype, "K": k, "UNITS": SCORER_UNITS, "BUCKETS": len(BUCKETS), "SPAN": span}
    groups = -(-positions.size // (k * span))
    return _launch(
        kernel, [sizes, settings, constants(*BUCKETS), *arrays], outputs, groups, LANES, **template
    )


def weigh(*arrays: mx.array) -> mx.array:
    return _weighing(WEIGH, arrays, [(arrays[2].shape, mx.float32)])[0]


def losses(logits: mx.array, targets: mx.array, log_probs: mx.array, *rest: mx.array) -> Any:
    """The gradient goes straight to the logits, which saves the passes of log-softmax's own."""
    return _losses(logits, targets, mx.stop_gradient(log_probs), *rest)


@mx.custom_function
def _losses(logits: mx.array, targets: mx.array, *arrays: mx.array) -> tuple[mx.array, ...]:
    return tuple(_weighing(LOSS, [*arrays, targets], [(targets.shape, mx.float32)] * 2))


@_losses.vjp
def _losses_back(primals: Any, cotangents: Any, _: Any) -> list[mx.array]:
    logits, targets, log_probs, of_hidden, *clues = primals[:8]
    scorer, following, rows = primals[8:], clues[2], targets.size
    # to_weight lacks the last unit, so the sums end with one spare number.
    edges = list(itertools.accumulate(weight.size for weight in scorer))
    outputs = [
        ((rows, following.shape[-1] + 1), mx.float32),
        ((-(-rows // SPAN), edges[-1] + 1), mx.float32),
        (of_hidden.shape, of_hidden.dtype),
    ]
    pulls, parts, d_of_hidden = _weighing(LOSS_BACK, [*primals[2:], targets, *cotangents], outputs, SPAN)
    inputs = [constants(logits.shape[-1], pulls.shape[1]), log_probs, following, targets, pulls]
    outputs = [(logits.shape, logits.dtype)]
    (d_logits,) = _launch(GRADIENT, inputs, outputs, rows, GROUP, T=logits.dtype, GROUP=GROUP)
    sums = mx.split(parts.sum(axis=0).astype(of_hidden.dtype), edges)
    d_scorer = [total.reshape(weight.shape) for total, weight in zip(sums, scorer, strict=False)]
    zeros = [mx.zeros_like(array) for array in (targets, log_probs, *clues)]
    return [d_logits, *zeros[:2], d_of_hidden, *zeros[2:], *d_scorer]


def mix(log_probs: mx.array, following: mx.array, log_weights: mx.array, temp: Maybe) -> mx.array:
    *rows, vocab_size = log_probs.shape
    temps = constants(dtype=mx.float32) if temp is None else mx.broadcast_to(temp, (*rows, 1))
    sizes = constants(vocab_size, following.shape[-1], temp is not None)
    inputs, outputs = [sizes, log_probs, following, log_weights, temps], [(log_probs.shape, mx.float32)]
    return _launch(MIX, inputs, outputs, log_probs.size // vocab_size, GROUP, GROUP=GROUP)[0]
