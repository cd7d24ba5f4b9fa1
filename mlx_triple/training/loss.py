"""A batch's weighted loss, in slices when the logits would be large."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ..models.cache import NO_STATE, State
from ..models.memory import MAX_LOGITS
from ..models.triple import LanguageModel
from ..ops import Matches, launch, lookup
from ..ops.activations import log_softmax
from ..ops.lookup_plain import pick

# The network also trains alone, with this share of the gradient, or it would lean on the lookup.
NETWORK_SHARE = 0.4

Arrays = dict[str, Any]


def with_matches(model: nn.Module, batch: Arrays) -> Arrays:
    """The batch with the lookup's matches in place of its history. This precedes the compiled step."""
    history = batch.pop("history", None)
    if isinstance(model, LanguageModel) and "phrases" in model:
        state = NO_STATE if history is None else State.holding(model.phrases.search_slots, history=history)
        batch["matches"] = list(model.phrases.search(batch["inputs"], state))
    return batch


def batch_loss(
    model: nn.Module, batch: Arrays, scale: mx.array, key: mx.array | None, checkpoint: bool
) -> mx.array:
    """sum(scale * weights * nll), float32. A `LanguageModel` holds at most `MAX_LOGITS` logits."""
    inputs, targets, weights = batch["inputs"], batch["targets"].flatten(), batch["weights"].flatten() * scale

    def scored(array: mx.array) -> mx.array:
        """(B, T, ...) to a row for each target."""
        if "positions" in batch:
            array = array[mx.arange(len(array))[:, None], batch["positions"]]
        return array.flatten(0, 1)

    if not isinstance(model, LanguageModel):
        return (_cross_entropy(scored(model(inputs)), targets) * weights).sum()
    hidden = model.hidden(inputs, key=key, checkpoint=checkpoint)
    rows = max(1, MAX_LOGITS // model.config.vocab_size)
    clues = None
    if "matches" in batch:
        matches = Matches(*batch["matches"])
        if inputs.size <= rows and "positions" not in batch:
            evidence_of = partial(
                model.phrases.evidence, tokens=inputs, lengths=matches.lengths, state=NO_STATE
            )
            return (_blended(model, hidden, batch["targets"], matches, evidence_of).flatten() * weights).sum()
        evidence = _evidence(model, mx.stop_gradient(hidden), inputs, matches, max(1, rows // len(inputs)))
        clues = [scored(part) for part in (*matches, evidence)]

    def loss_of(hidden: mx.array, span: slice) -> mx.array:
        if clues is None:
            return (_cross_entropy(model.head(hidden), targets[span]) * weights[span]).sum()
        *own, evidence = (part[span] for part in clues)
        return (
            _blended(model, hidden, targets[span], Matches(*own), lambda _: evidence) * weights[span]
        ).sum()

    if targets.size <= rows:
        return loss_of(scored(hidden), slice(None))
    return _sliced_loss(model, scored(hidden), loss_of, rows)


def _cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    if not launch.platform():
        # On a CPU, MLX's own is slow and adds up in the logits' type.
        return -pick(log_softmax(logits), targets[:, None]).squeeze(1)
    return mx.fast.cross_entropy(logits, mx.stop_gradient(targets))


def _blended(
    model: LanguageModel,
    hidden: mx.array,
    targets: mx.array,
    matches: Matches,
    evidence_of: Callable[[mx.array], mx.array],
) -> mx.array:
    """The mixture's loss, with the gradient of a blend of that and the network's own."""
    of_hidden, hidden = cast(Any, _side_product(hidden, model.phrases.from_hidden))
    logits = model.head(hidden)
    log_probs = log_softmax(logits)
    evidence, scorer = evidence_of(log_probs), model.phrases.scorer
    mixed, own = lookup.losses(logits, targets, log_probs, of_hidden, matches, evidence, scorer)
    return mixed + NETWORK_SHARE * (own - mixed - mx.stop_gradient(own - mixed))


@mx.custom_function
def _side_product(x: mx.array, weight: mx.array) -> tuple[mx.array, mx.array]:
    """`x @ weight`, and x for its main use, so that one product can add both of its gradients."""
    return x @ weight, x


@_side_product.vjp
def _(primals: Any, cotangents: Any, _: Any) -> tuple[mx.array, mx.array]:
    x, weight = primals
    d_side, d_main = (part.flatten(0, -2) for part in cotangents)
    return mx.addmm(d_main, d_side, weight.T).reshape(x.shape), x.flatten(0, -2).T @ d_side


def _evidence(
    model: LanguageModel, hidden: mx.array, inputs: mx.array, matches: Matches, step: int
) -> mx.array:
    state = State.holding(model.phrases.slots)
    parts: list[mx.array] = []
    for start in range(0, inputs.shape[1], step):
        span = slice(start, start + step)
        piece = mx.depends(hidden[:, span], parts[-1:]) if parts else hidden[:, span]
        log_probs = log_softmax(model.head(piece))
        parts.append(model.phrases.evidence(log_probs, inputs[:, span], matches.lengths[:, span], state))
    return mx.concatenate(parts, axis=1)


def _sliced_loss(
    model: LanguageModel, hidden: mx.array, loss_of: Callable[[mx.array, slice], mx.array], rows: int
) -> mx.array:
    """Each slice takes its gradients as soon as it has its logits, so they are never kept or recomputed."""
    outside_blocks = {name: tree for name, tree in model.trainable_parameters().items() if name != "layers"}
    names, parameters = zip(*tree_flatten(outside_blocks), strict=True)

    @mx.value_and_grad
    def one_slice(inputs: list[mx.array], span: slice) -> mx.array:
        model.update(tree_unflatten(list(zip(names, inputs[1:], strict=True))))
        return loss_of(inputs[0], span)

    @mx.custom_function
    def loss_and_gradients(hidden: mx.array, *parameters: mx.array) -> tuple[mx.array, ...]:
        totals = [mx.zeros(()), *(mx.zeros(parameter.shape) for parameter in parameters)]
        d_hidden: list[mx.array] = []
        for start in range(0, len(hidden), rows):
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
