"""AdamW, RMSProp and Muon behind one learning rate, one schedule and one decoupled weight decay."""

import math
from collections import defaultdict
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx.utils import tree_flatten, tree_unflatten

from .recipe import Recipe

# A depthwise convolution's taps are of size 1, far above the other weights, so they take larger steps.
TAP_RATE = 4
# About the RMS of an AdamW update, so that one learning rate serves Muon too.
UPDATE_RMS = 0.2
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def is_hidden_matrix(name: str, value: mx.array) -> bool:
    """Whether Muon suits the parameter: embeddings, norms, biases and gates go to Adam."""
    lookup = name.startswith(("embed.", "position.", "retrieval."))
    return name.endswith(".weight") and value.ndim > 1 and len(value) > 2 and not lookup


class Optimizer:
    """Safe inside `mx.compile` when `state` is among the inputs and outputs."""

    def __init__(self, recipe: Recipe, params: dict[str, Any]) -> None:
        self.recipe = recipe
        self._rule: optim.Optimizer
        if recipe.optimizer == "rmsprop":
            self._rule = optim.RMSprop(recipe.learning_rate, alpha=recipe.beta2)
        else:
            self._rule = optim.Adam(recipe.learning_rate, [recipe.beta1, recipe.beta2], bias_correction=True)
        self._matrices = []
        moments: dict[str, dict[str, mx.array]] = {}
        for name, value in dict(tree_flatten(params)).items():
            if recipe.optimizer == "muon" and is_hidden_matrix(name, value):
                self._matrices.append(name)
                moments[name] = {"v": mx.zeros_like(value)}
            else:
                self._rule.init_single(value, moments.setdefault(name, {}))
        self.state: dict[str, Any] = {
            "step": mx.array(0, mx.uint32),
            "moments": tree_unflatten(list(moments.items())),
        }

    def _moments(self, name: str) -> dict[str, mx.array]:
        node = self.state["moments"]
        for part in name.split("."):
            node = node[int(part) if isinstance(node, list) else part]
        return node

    def update(self, params: dict[str, Any], grads: dict[str, Any], factor: mx.array) -> dict[str, Any]:
        """The parameters after one update at `factor` times the learning rate."""
        self.state["step"] = self._rule.state["step"] = self.state["step"] + 1
        rate = self.recipe.learning_rate * factor
        kept = 1 - rate * self.recipe.weight_decay
        gradients = dict(tree_flatten(grads))
        moments = {name: self._moments(name) for name in gradients}
        matrices = {name: gradients[name] for name in self._matrices}
        directions = _muon_directions(matrices, moments, self.recipe.beta1)
        updated = []
        for name, value in dict(tree_flatten(params)).items():
            if name in directions:
                value = value * kept - rate * directions[name]
            else:
                # The paper decays every parameter; with Muon, only its matrices decay.
                value = value if directions else value * kept
                self._rule.learning_rate = rate * TAP_RATE if name.endswith(".taps") else rate
                value = self._rule.apply_single(gradients[name], value, moments[name])
            updated.append((name, value))
        return tree_unflatten(updated)


def _muon_directions(
    gradients: dict[str, mx.array], moments: dict[str, dict[str, mx.array]], momentum: float
) -> dict[str, mx.array]:
    """Muon (Jordan et al., 2024) at a learning rate of 1. Advances the momentum `v` in `moments`.

    MLX's own takes one matrix at a time, which is most of a small model's launches.
    """
    by_shape: defaultdict[tuple[int, ...], dict[str, mx.array]] = defaultdict(dict)
    for name, gradient in gradients.items():
        velocity = moments[name]["v"] = momentum * moments[name]["v"] + (1 - momentum) * gradient
        ahead = (momentum * velocity + (1 - momentum) * gradient).flatten(1)
        ahead = ahead.T if _is_tall(gradient) else ahead
        by_shape[ahead.shape][name] = ahead

    found = {}
    for (_, columns), matrices in by_shape.items():
        stack = orthogonalise(mx.stack(list(matrices.values())))
        for name, matrix in zip(matrices, mx.split(stack, len(matrices)), strict=True):
            matrix = matrix.squeeze(0).T if _is_tall(gradients[name]) else matrix
            found[name] = matrix.reshape(gradients[name].shape) * (UPDATE_RMS * math.sqrt(columns))
    return found


def orthogonalise(x: mx.array) -> mx.array:
    """Bring the singular values of wide matrices (N, rows, columns) near 1."""
    a, b, c = _QUINTIC
    x = x / (mx.sqrt(x.square().sum((1, 2), keepdims=True)) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.swapaxes(1, 2)
        x = mx.addmm(x, mx.addmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x


def _is_tall(weight: mx.array) -> bool:
    return len(weight) ** 2 > weight.size
