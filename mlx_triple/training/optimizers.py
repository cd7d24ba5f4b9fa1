"""AdamW, RMSProp and Muon behind one learning rate, one schedule and one decoupled weight decay."""

from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx.utils import tree_flatten, tree_unflatten

from . import muon
from .recipe import Recipe

# A depthwise convolution's taps are of size 1, far above the other weights, so they take larger steps.
TAP_RATE = 4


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
        directions = muon.directions(matrices, moments, self.recipe.beta1)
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
