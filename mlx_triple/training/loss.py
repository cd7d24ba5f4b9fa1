"""The weighted vocabulary loss, in slices when the logits would be large."""

from typing import Any, cast

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..models.memory import MAX_LOGITS
from ..models.triple import LanguageModel


def vocabulary_loss(model: LanguageModel, hidden: mx.array, targets: mx.array, weights: mx.array) -> mx.array:
    """sum(weights * nll), float32, for `hidden` (..., d) and `targets` and `weights` (...).

    Neither the forward nor the backward pass holds more than `MAX_LOGITS` logits at a time.
    """
    hidden, targets, weights = hidden.flatten(0, -2), targets.flatten(), weights.flatten()
    rows = max(1, MAX_LOGITS // model.config.vocab_size)
    if targets.size <= rows:
        return _whole_loss(model, hidden, targets, weights)
    return _sliced_loss(model, hidden, targets, weights, rows)


def _whole_loss(model: LanguageModel, hidden: mx.array, targets: mx.array, weights: mx.array) -> mx.array:
    logits = model.head(hidden)
    if mx.default_device() == mx.cpu:
        # Only the GPU kernels accumulate in float32 by themselves.
        logits = logits.astype(mx.float32)
    return (mx.fast.cross_entropy(logits, mx.stop_gradient(targets)) * weights).sum()


def _sliced_loss(
    model: LanguageModel, hidden: mx.array, targets: mx.array, weights: mx.array, rows: int
) -> mx.array:
    """Each slice takes its gradients as soon as it has its logits, so they are never kept or recomputed."""
    outside_blocks = {name: tree for name, tree in model.trainable_parameters().items() if name != "layers"}
    names, parameters = zip(*tree_flatten(outside_blocks), strict=True)

    @mx.value_and_grad
    def one_slice(inputs: list[mx.array], span: slice) -> mx.array:
        model.update(tree_unflatten(list(zip(names, inputs[1:], strict=True))))
        return _whole_loss(model, inputs[0], targets[span], weights[span])

    @mx.custom_function
    def loss_and_gradients(hidden: mx.array, *parameters: mx.array) -> tuple[mx.array, ...]:
        totals = [mx.zeros(()), *(mx.zeros(parameter.shape) for parameter in parameters)]
        d_hidden: list[mx.array] = []
        for start in range(0, targets.size, rows):
            span = slice(start, start + rows)
            # Without this ordering the scheduler is free to start every slice at once.
            piece = mx.depends(hidden[span], totals + d_hidden[-1:])
            loss, (d_piece, *d_parameters) = one_slice([piece, *parameters], span)
            totals = [total + part for total, part in zip(totals, [loss, *d_parameters], strict=True)]
            d_hidden.append(d_piece)
        return totals[0], mx.concatenate(d_hidden), *totals[1:]

    @loss_and_gradients.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
        pairs = zip(outputs[1:], primals, strict=True)
        return tuple((cotangents[0] * gradient).astype(primal.dtype) for gradient, primal in pairs)

    loss = cast(Any, loss_and_gradients(hidden, *parameters))[0]
    model.update(outside_blocks)
    return loss
