"""MLX's optimizers behind one learning rate, one schedule and one decoupled weight decay."""

import math
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
from mlx.utils import tree_flatten, tree_unflatten

from .recipe import Recipe

# Muon's update is scaled to this RMS, which is about AdamW's, so that one learning rate serves both.
MUON_RMS = 0.2
MUON_MOMENTUM = 0.95


def is_hidden_matrix(name: str, value: mx.array) -> bool:
    """Whether Muon suits the parameter: embeddings, norms, biases and gates go to AdamW."""
    lookup = name.startswith(("embed.", "position.", "unembed.", "retrieval."))
    return name.endswith(".weight") and value.ndim > 1 and len(value) > 2 and not lookup


class Optimizer:
    """Safe inside `mx.compile` when `state` is among the inputs and outputs."""

    def __init__(self, recipe: Recipe, params: dict[str, Any]) -> None:
        self.recipe = recipe
        self.x = {k: float(v) for k, v in (p.split(":") for p in recipe.x.split("/") if p)}
        rate = recipe.learning_rate
        self._muon = optim.Muon(rate, momentum=self.x.get("mom", MUON_MOMENTUM), weight_decay=0.0)
        self._other: optim.Optimizer
        if recipe.optimizer == "rmsprop":
            self._other = optim.RMSprop(rate, alpha=recipe.beta2)
        else:
            self._other = optim.Adam(rate, betas=[recipe.beta1, recipe.beta2], bias_correction=True)
        flat = tree_flatten(params, destination={})
        self._matrices = {
            name
            for name, value in flat.items()
            if recipe.optimizer == "muon" and is_hidden_matrix(name, value)
        }
        moments: dict[str, dict[str, mx.array]] = {name: {} for name in flat}
        for name, value in flat.items():
            self._rule(name).init_single(value, moments[name])
        self.state: dict[str, Any] = {
            "step": mx.array(0, mx.uint32),
            "moments": tree_unflatten(list(moments.items())),
        }

    def _rule(self, name: str) -> optim.Optimizer:
        return self._muon if name in self._matrices else self._other

    def _moments(self, name: str) -> dict[str, mx.array]:
        node = self.state["moments"]
        for part in name.split("."):
            node = node[int(part) if isinstance(node, list) else part]
        return node

    def update(self, params: dict[str, Any], grads: dict[str, Any], factor: mx.array) -> dict[str, Any]:
        """The parameters after one update at `factor` times the learning rate."""
        self.state["step"] = self._other.state["step"] = self.state["step"] + 1
        rate = self.recipe.learning_rate * factor
        flat_grads = tree_flatten(grads, destination={})
        updated = []
        for name, value in tree_flatten(params, destination={}).items():
            rule = self._rule(name)
            # The paper decays every parameter; with Muon, only its matrices decay.
            if rule is self._muon or not self._matrices:
                value = value * (1 - rate * self.recipe.weight_decay)
            if name == "embed.weight" and "ewd" in self.x:
                value = value * (1 - rate * self.x["ewd"])
            scale = (
                _muon_scale(value)
                if rule is self._muon
                else self.x.get("emb" if "embed" in name else "adam", 1.0)
            )
            rule.learning_rate = rate * scale
            updated.append((name, rule.apply_single(flat_grads[name], value, self._moments(name))))
        return tree_unflatten(updated)


def _muon_scale(value: mx.array) -> float:
    """MLX's orthogonal update, with its own scaling for tall matrices, has an RMS of 1 / √columns."""
    return MUON_RMS * math.sqrt(value.size / len(value))
