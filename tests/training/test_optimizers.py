import math
from types import SimpleNamespace

import mlx.core as mx
import mlx.optimizers as stock
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from mlx_triple.training import optimizers
from mlx_triple.training.optimizers import UPDATE_RMS, Optimizer
from mlx_triple.training.recipe import Recipe, make_recipe

# Tall and wide matrices share a batch, and a convolution counts as (outputs, everything else).
SHAPES = [(6, 20), (20, 6), (6, 20), (9, 9), (6, 5, 7), (30, 4)]


def random_tree(shapes):
    return {"layers": [{"weight": mx.random.normal(shape)} for shape in shapes]}


def step(optimizer, parameters, gradients, factor=1.0):
    arguments = optimizer.pack(parameters), optimizer.moments, optimizer.flatten(gradients), mx.array(factor)
    weights, optimizer.moments, _ = optimizer.update(*arguments)
    return optimizer.unpack(weights)


@pytest.mark.parametrize("platform", [None, "metal"])  # on a GPU, the smaller matrices are padded
def test_batched_muon_is_mlxs_muon_at_a_fixed_update_size(monkeypatch, platform):
    monkeypatch.setattr(optimizers, "launch", SimpleNamespace(platform=lambda: platform))
    mx.random.seed(0)
    ours = random_tree(SHAPES)
    recipe = Recipe(optimizer="muon", learning_rate=0.1, beta1=0.8, weight_decay=0.0, grad_clip=0)
    optimizer, theirs = Optimizer(recipe, ours), list(ours["layers"])
    singles = [
        stock.Muon(0.1 * UPDATE_RMS * math.sqrt(math.prod(shape[1:])), momentum=0.8, weight_decay=0.0)
        for shape in SHAPES
    ]
    for _ in range(3):
        gradients = random_tree(SHAPES)
        ours = step(optimizer, ours, gradients)
        theirs = [
            single.apply_gradients(*both)
            for single, *both in zip(singles, gradients["layers"], theirs, strict=True)
        ]
    for one, other in zip(ours["layers"], theirs, strict=True):
        np.testing.assert_allclose(np.array(one["weight"]), np.array(other["weight"]), atol=1e-4)


@pytest.mark.parametrize("decades", [0, 3, 12])
def test_orthogonalising_keeps_its_precision_on_gradients_of_low_rank(decades):
    random = np.random.default_rng(decades)
    x = (random.standard_normal((32, 32)) * np.logspace(0, -decades, 32)) @ random.standard_normal((32, 96))
    left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    found = optimizers.orthogonalise(mx.array(x[None], mx.float32))
    np.testing.assert_allclose(np.array(found[0]), (left * values) @ right, atol=2e-5)


def test_adamw_is_mlxs_adamw():
    mx.random.seed(1)
    ours = theirs = random_tree([(4, 3), (5,)])
    optimizer = Optimizer(Recipe(learning_rate=0.1, grad_clip=0), ours)
    reference = stock.AdamW(0.05, weight_decay=0.05, bias_correction=True)
    for _ in range(3):
        gradients = random_tree([(4, 3), (5,)])
        ours = step(optimizer, ours, gradients, 0.5)
        theirs = reference.apply_gradients(gradients, theirs)
    for one, other in zip(ours["layers"], theirs["layers"], strict=True):
        np.testing.assert_allclose(np.array(one["weight"]), np.array(other["weight"]), atol=1e-6)


@pytest.mark.parametrize(("name", "moments"), [("muon", "v"), ("adamw", "mv"), ("rmsprop", "v")])
def test_the_state_has_each_parameters_moments_and_restores_them_exactly(name, moments):
    mx.random.seed(2)
    recipe, start, gradients = Recipe(optimizer=name, grad_clip=0), random_tree(SHAPES), random_tree(SHAPES)
    first, second = Optimizer(recipe, start), Optimizer(recipe, start)
    step(first, start, gradients)
    for layer, gradient in zip(first.state["moments"]["layers"], gradients["layers"], strict=True):
        assert sorted(layer["weight"]) == list(moments)
        expected = 0.1 * gradient["weight"] if name == "muon" else 0.001 * gradient["weight"] ** 2
        np.testing.assert_allclose(np.array(layer["weight"]["v"]), np.array(expected), rtol=1e-5)
    second.state = first.state
    same = tree_map(mx.array_equal, step(first, start, gradients), step(second, start, gradients))
    assert all(equal for _, equal in tree_flatten(same))


def test_with_muon_only_the_hidden_matrices_decay():
    parameters = {"embed": {"weight": mx.ones((8, 4))}, "up": {"weight": mx.ones((8, 4)), "bias": mx.ones(8)}}
    zeros = {name: {key: 0 * value for key, value in part.items()} for name, part in parameters.items()}
    optimizer = Optimizer(Recipe(optimizer="muon", learning_rate=0.5, weight_decay=0.5), parameters)
    updated = step(optimizer, parameters, zeros)
    assert (updated["up"]["weight"] == 0.75).all()
    assert (updated["up"]["bias"] == 1).all()
    assert (updated["embed"]["weight"] == 1).all()


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 3, None])
def test_a_schedule_rises_to_one_and_falls_without_reaching_zero(schedule, warmup):
    recipe = Recipe(iters=100, warmup=warmup, schedule=schedule)
    factors = [recipe.rate_factor(step) for step in range(100)]
    peak = factors.index(1)
    assert factors[:peak] == sorted(factors[:peak])
    assert factors[peak:] == sorted(factors[peak:], reverse=True)
    assert 0 < factors[-1] < 0.02


def test_the_papers_models_keep_the_papers_recipe_until_a_size_is_named():
    assert make_recipe("triple-hybrid") == Recipe()
    assert make_recipe("triple-hybrid", "small") == make_recipe("triple", "small")
    assert make_recipe("triple") == make_recipe("triple", "tiny")
