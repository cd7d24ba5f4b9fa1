"""What a model costs: parameters and arithmetic."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..ops.lookup_plain import BUCKETS, FEATURES, SCORER_UNITS
from .build import make_model, mixer_file
from .config import CONV_TAPS, ModelConfig

EQUAL_WITHIN = 0.02  # counts of parameters that differ by this share pass as equal


def count_parameters(model: nn.Module) -> int:
    return sum(value.size for value in dict(tree_flatten(model.parameters())).values())


@functools.cache
def parameters_of(config: ModelConfig) -> int:
    return count_parameters(make_model(config))


def are_equal(counts: Collection[int]) -> bool:
    return max(counts) <= (1 + EQUAL_WITHIN) * min(counts)


def match_parameters(configs: Sequence[ModelConfig]) -> list[ModelConfig]:
    """Each with the FFN width that brings its parameters nearest to `triple`'s, or else to the first's."""
    target = parameters_of(next((config for config in configs if config.arch == "triple"), configs[0]))

    def matched(config: ModelConfig) -> ModelConfig:
        own, wider = parameters_of(config), replace(config, ffn_ratio=config.ffn_ratio + 8)
        per_unit = (parameters_of(wider) - own) / (wider.ffn_width - config.ffn_width)
        exact = config.ffn_width + (target - own) / per_unit
        # Products are fastest at multiples of 8, which are too far apart only in the smallest models.
        multiple = 8 if abs(8 * round(exact / 8) - exact) * per_unit < 0.4 * EQUAL_WITHIN * target else 1
        width = multiple * max(1, round(exact / multiple))
        return (
            config
            if own == target
            else replace(config, ffn_ratio=width / config.d_model, ffn_multiple=multiple)
        )

    return [matched(config) for config in configs]


def forward_flops(config: ModelConfig, seq_len: int, *, as_published: bool = False) -> int:
    """FLOPs of one sequence, counted as in the paper's table 5: two for a multiply-add, attention unmasked.

    The paper scores every pair of positions for retrieval, and projects to the vocabulary a second time for
    logit fusion. This package does neither, and counts them only with `as_published`.
    """
    d, heads, size = config.d_model, config.heads, config.state_dim

    def feed_forward(matrices: int) -> int:
        return 2 * matrices * d * config.ffn_width

    def recurrence(slots: int) -> int:
        projections = 2 * d * heads * (4 * size + 2 + slots + (slots or size))
        return projections + heads * size * (6 * (2 * slots or size) + 1)

    if own := mixer_file(config):
        mixer = own.cost(config)[0]
    elif config.attends:
        mixer = 8 * d * d + 4 * seq_len * d
    else:
        mixer = recurrence(config.slots if config.mixer == "slot" else 0)
    layer = mixer + feed_forward(3 if config.ffn == "swiglu" else 2) + 2 * d * config.layer_conv
    head = 2 * d * config.vocab_size
    token = config.layers * layer + head + config.conv * 2 * CONV_TAPS * d * d
    if config.side_layer:
        token += recurrence(0) + feed_forward(2) + 2 * d * heads * size + as_published * head

    if config.phrase_lookup:
        # Its search compares and sorts, and does no arithmetic.
        token += 2 * SCORER_UNITS * (d + len(BUCKETS) + config.matches * (FEATURES + 2))

    lookups = (config.query == "token") + sum(map(config.retrieves_in, range(config.layers)))
    if lookups:
        scores = seq_len - 1 if as_published else 2 * min(seq_len, config.vocab_size)
        gates = config.gate * (2 if config.query == "token" else 1)
        token += lookups * (2 * d * (2 * config.key_dim + d + gates + config.top_k) + config.key_dim * scores)
        token += lookups * (config.fusion == "concat") * 4 * d * d
        token += (as_published and config.fusion == "logits") * head
    return seq_len * token
