"""The default model, and that of format 1, against an independent float64 loop."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from . import reference
from .test_model import lively_model

TEXT = [1, 5, 9, 2, 7, 7, 3, 1, 5, 9, 2, 7, 4, 4, 4, 4, 0, 22, 1, 5, 9, 2, 7, 7, 3, 1, 5, 9, 2, 8, 5, 9]


@pytest.mark.parametrize(
    "settings",
    [{"matches": 4, "history": 20}, {"phrase_lookup": False, "query": "token"}],
    ids=["phrases", "tokens"],
)
def test_probabilities_and_gradients(settings):
    model = lively_model("triple", **settings)
    weights = {name: np.array(value, np.float64) for name, value in tree_flatten(model.parameters())}
    random = np.random.default_rng(0)
    cotangent = random.normal(size=(len(TEXT), 23))

    def total():
        log_probs = nn.log_softmax(model(mx.array([TEXT]))[0])
        return (log_probs * mx.array(cotangent, mx.float32)).sum(), log_probs

    (_, found), gradients = nn.value_and_grad(model, total)()
    np.testing.assert_allclose(found, reference.log_probs(weights, model.config, TEXT), rtol=1e-4, atol=1e-4)
    for name, gradient in tree_flatten(gradients):
        step = 1e-6 * random.normal(size=gradient.shape)
        above, below = (
            reference.log_probs(weights | {name: weights[name] + own}, model.config, TEXT, weights)
            for own in (step, -step)
        )
        terms = np.array(gradient) * step
        assert abs(terms.sum() - ((above - below) * cotangent).sum() / 2) <= 1e-3 * np.linalg.norm(terms), (
            name
        )
