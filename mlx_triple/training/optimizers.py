"""AdamW, RMSProp and Muon behind one learning rate, one schedule and one decoupled weight decay."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.optimizers as optim
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from ..ops import launch
from ..ops.join import join, split
from .recipe import Recipe

Tree = Any  # nested dicts and lists of arrays

# A depthwise convolution's taps are of size 1, far above the other weights, so they take larger steps.
TAP_RATE = 4
# About the RMS of an AdamW update, so that one learning rate serves Muon too.
UPDATE_RMS = 0.2
_QUINTIC = (3.4445, -4.7750, 2.0315)
# Five iterations. Each multiplies the rounding error in G by up to 12, so G is taken afresh after two.
_ROUNDS = (2, 3)
# On a GPU, matrices are padded to join larger ones if that adds less time than their own launches take.
PADDING_FLOPS = 6e8


def is_hidden_matrix(name: str, value: mx.array) -> bool:
    """Whether Muon suits the parameter: embeddings, norms, biases and gates go to Adam."""
    lookup = name.startswith(("embed.", "position.", "retrieval."))
    return name.endswith(".weight") and value.ndim > 1 and len(value) > 2 and not lookup


class _Group(NamedTuple):
    """Parameters that lie end to end in one vector, and are updated as one."""

    shapes: dict[str, tuple[int, ...]]
    matrix: tuple[int, int] | None  # the rows and columns of each, if they are Muon's
    rate: int  # times the learning rate

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


class Optimizer:
    """Works on a few vectors, so that a step takes as many launches at any depth.

    `pack` makes those of the weights, and `moments` holds its own. `state` is `moments` by parameter.
    """

    def __init__(self, recipe: Recipe, parameters: Tree, tables: Collection[str] = ()) -> None:
        """`tables` names the embeddings, which Muon leaves to Adam."""
        self.recipe = recipe
        self._rule: optim.Optimizer
        if recipe.optimizer == "rmsprop":
            self._rule = optim.RMSprop(recipe.learning_rate, alpha=recipe.beta2)
        else:
            self._rule = optim.Adam(recipe.learning_rate, [recipe.beta1, recipe.beta2], bias_correction=True)
        members: defaultdict[Any, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name, value in _leaves(parameters).items():
            muon = recipe.optimizer == "muon" and name not in tables and is_hidden_matrix(name, value)
            matrix = (len(value), value.size // len(value)) if muon else None
            members[matrix, TAP_RATE if name.endswith(".taps") else 1][name] = value.shape
        self._groups = [_Group(shapes, *kind) for kind, shapes in members.items()]

        self.moments: Tree = {"step": mx.array(0, mx.uint32), "groups": []}
        for group in self._groups:
            moments = {"v": mx.zeros(group.size)}
            if not group.matrix:
                self._rule.init_single(moments["v"], moments)
            self.moments["groups"].append(moments)

    def pack(self, parameters: Tree) -> list[mx.array]:
        leaves = _leaves(parameters)
        return [_packed(leaves, group) for group in self._groups]

    def unpack(self, vectors: Sequence[mx.array]) -> Tree:
        """The parameters, as views."""
        pairs = zip(vectors, self._groups, strict=True)
        return tree_unflatten([leaf for vector, group in pairs for leaf in _unpacked(vector, group)])

    def flatten(self, gradients: Tree) -> mx.array:
        """The gradient that `update` takes: one float32 vector."""
        leaves = _leaves(gradients)
        return join([leaves[name] for group in self._groups for name in group.shapes])

    @property
    def state(self) -> Tree:
        """As it is stored: the step, and each moment of each parameter."""
        leaves = [
            leaf
            for group, moments in zip(self._groups, self.moments["groups"], strict=True)
            for moment, vector in moments.items()
            for leaf in _unpacked(vector, group, f".{moment}")
        ]
        return {"step": self.moments["step"], "moments": tree_unflatten(leaves)}

    @state.setter
    def state(self, state: Tree) -> None:
        leaves = _leaves(state["moments"])
        groups = [
            {moment: _packed(leaves, group, f".{moment}") for moment in moments}
            for group, moments in zip(self._groups, self.moments["groups"], strict=True)
        ]
        self.moments = {"step": state["step"], "groups": groups}

    def update(
        self, weights: Sequence[mx.array], moments: Tree, gradient: mx.array, factor: mx.array
    ) -> tuple[list[mx.array], Tree, mx.array]:
        """The weights and moments after a step at `factor` times the rate, and the norm before clipping."""
        recipe, groups = self.recipe, self._groups
        norm = mx.sqrt(gradient.square().sum())
        parts = split(gradient, [(group.size,) for group in groups])
        if recipe.grad_clip:
            shrink = mx.minimum(recipe.grad_clip / (norm + 1e-6), 1.0)
            parts = [part * shrink for part in parts]
        step = self._rule.state["step"] = moments["step"] + 1
        rate = recipe.learning_rate * factor
        kept = 1 - rate * recipe.weight_decay

        states, weights = [dict(state) for state in moments["groups"]], list(weights)
        ahead = {}
        for index, (group, part, state) in enumerate(zip(groups, parts, states, strict=True)):
            if group.matrix:
                # Muon (Jordan et al., 2024). MLX's own takes one matrix at a time.
                state["v"] = recipe.beta1 * state["v"] + (1 - recipe.beta1) * part
                ahead[index] = (recipe.beta1 * state["v"] + (1 - recipe.beta1) * part).reshape(
                    -1, *group.matrix
                )
            else:
                # The paper decays every parameter; with Muon, only its matrices decay.
                decayed = weights[index] if any(other.matrix for other in groups) else weights[index] * kept
                self._rule.learning_rate = rate * group.rate
                weights[index] = self._rule.apply_single(part, decayed, state)
        for index, direction in _directions(ahead).items():
            size = UPDATE_RMS * math.sqrt(max(direction.shape[1:]))
            weights[index] = (
                weights[index].reshape(direction.shape) * kept - direction * size * rate
            ).flatten()
        return weights, {"step": step, "groups": states}, norm


def _leaves(tree: Tree) -> dict[str, mx.array]:
    return dict(tree_flatten(tree))


def _packed(leaves: dict[str, mx.array], group: _Group, suffix: str = "") -> mx.array:
    return mx.concatenate([leaves[name + suffix].flatten() for name in group.shapes])


def _unpacked(vector: mx.array, group: _Group, suffix: str = "") -> Iterator[tuple[str, mx.array]]:
    names = [name + suffix for name in group.shapes]
    return zip(names, split(vector, list(group.shapes.values())), strict=True)


def _directions(stacks: dict[int, mx.array]) -> dict[int, mx.array]:
    """Orthogonalise stacks (N, rows, columns) in as few batches as pays. Zeros around a matrix stay zero."""
    tall = {key for key, stack in stacks.items() if stack.shape[1] > stack.shape[2]}
    wide = {key: stack.swapaxes(1, 2) if key in tall else stack for key, stack in stacks.items()}
    spare = PADDING_FLOPS if launch.platform() else 0
    batches: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for key in sorted(wide, key=lambda key: -_flops(*wide[key].shape[1:])):
        count, rows, columns = wide[key].shape
        roomy = (shape for shape in batches if shape[0] >= rows and shape[1] >= columns)
        cheap = (shape for shape in roomy if count * (_flops(*shape) - _flops(rows, columns)) <= spare)
        batches[next(cheap, (rows, columns))].append(key)

    found = {}
    for (rows, columns), keys in batches.items():
        batch = orthogonalise(mx.concatenate([_padded(wide[key], rows, columns) for key in keys]))
        start = 0
        for key in keys:
            count, rows, columns = wide[key].shape
            own, start = batch[start : start + count, :rows, :columns], start + count
            found[key] = own.swapaxes(1, 2) if key in tall else own
    return found


def _flops(rows: int, columns: int) -> int:
    return 2 * rows * rows * (4 * columns + 14 * rows)


def _padded(stack: mx.array, rows: int, columns: int) -> mx.array:
    below, beside = rows - stack.shape[1], columns - stack.shape[2]
    return mx.pad(stack, [(0, 0), (0, below), (0, beside)]) if below or beside else stack


def orthogonalise(x: mx.array) -> mx.array:
    """Bring the singular values of wide matrices (N, rows, columns) near 1.

    An iteration is x ← (a + b G + c G²) x with G = x xᵀ. A round updates only G and the product of those
    factors, which are square and so smaller than x.
    """
    a, b, c = _QUINTIC
    # One launch gives each matrix a norm of 1 / scale, and the first iteration takes that out.
    area = x.shape[1] * x.shape[2]
    x, scale = mx.fast.rms_norm(x.flatten(1), None, 1e-14 / area).reshape(x.shape), area**-0.5
    diagonal = mx.array(a * np.eye(x.shape[1], dtype=np.float32))
    for iterations in _ROUNDS:
        gram = x @ x.swapaxes(1, 2)
        terms = mx.addmm(gram, gram, gram, alpha=c * scale**4, beta=b * scale**2)
        product = (terms + diagonal) * scale
        for _ in range(iterations - 1):
            half, scale = mx.addmm(gram, terms, gram, alpha=scale**2, beta=a * scale**2), 1.0
            gram = mx.addmm(half, half, terms, beta=a)
            terms = mx.addmm(gram, gram, gram, alpha=c, beta=b)
            product = mx.addmm(product, terms, product, beta=a)
        x = product @ x
    return x
