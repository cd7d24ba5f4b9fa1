"""The phrase lookup after its search, in ordinary MLX operations: evidence, weights, mixture and loss.

Matches are (..., M): k from the history, followed by k from a context if there is one. `scorer` is
from_match, from_rank, from_counts, from_network and to_weight.
"""

import contextlib
import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from .activations import SMALLEST, log_softmax
from .norm import Maybe, with_history
from .phrase import extend_history

# The weights have a row for each bucket, so a saved model depends on these.
BUCKETS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)
LONGEST = BUCKETS[-1]
FEATURES = len(BUCKETS) + 4
SCORER_UNITS = 16
# The scorer's weights are stored this many times smaller, so that they learn as much faster.
SCORER_RATE = 3.0
NEVER = -1e4  # the log-weight of a place without a match
# A weight is at most exp(this) times the network's probability, which keeps their ratio a float32.
MOST_GAIN = 80.0


def pick(values: mx.array, ids: mx.array) -> mx.array:
    return mx.take_along_axis(values, mx.stop_gradient(ids), axis=-1)


def chance(vocab_size: int) -> float:
    """Nats a token past which a phrase is nearly as unlikely as random tokens."""
    return max(2.0, math.log(vocab_size) - 3.5)


def untrusted(evidence: mx.array, lengths: mx.array, vocab_size: int) -> mx.array:
    """`evidence`, capped just short of where `weigh` gives trust."""
    return mx.minimum(evidence, chance(vocab_size) * mx.stop_gradient(lengths) + 7)


def advance(
    found: Sequence[mx.array], tokens: mx.array, history: Maybe, best: Maybe, mask: Maybe = None
) -> tuple[list[mx.array], Maybe, mx.array]:
    if mask is None and tokens.shape[1] == 1 and history is not None and best is not None:
        # Inside `mx.compile`, arrays have no values yet.
        with contextlib.suppress(ValueError):
            return _advance_on_host(*map(np.asarray, (tokens, history, best, *found)))
    positions, lengths, following = (part[..., :1] for part in found)
    own = mx.concatenate([positions - 1, mx.minimum(lengths, 1), following], axis=-1)
    joined, best = with_history(own, 1, best, mask)
    pairs = zip(found, mx.split(joined[:, :-1], 3, axis=-1), strict=True)
    matches = [mx.concatenate([part[..., :-1], last], axis=-1) for part, last in pairs]
    return matches, None if history is None else extend_history(history, tokens, mask), best


def _advance_on_host(
    tokens: np.ndarray, history: np.ndarray, best: np.ndarray, *found: np.ndarray
) -> tuple[list[mx.array], Maybe, mx.array]:
    """A decoding step. Its search ran here too, and a dozen MLX operations would cost as much again."""
    matches = np.array(found)
    own = np.minimum(matches[..., 0].transpose(1, 2, 0) - (1, 0, 0), (0, 1, 2**31 - 1)).astype(np.int32)
    matches[..., -1] = best.transpose(2, 0, 1)
    history = np.concatenate([history[:, 1:], tokens + 1], axis=1)
    return [mx.array(part) for part in matches], mx.array(history), mx.array(own)


def evidence(
    log_probs: mx.array,
    tokens: mx.array,
    lengths: mx.array,
    expected: Maybe,
    surprises: Maybe,
    mask: Maybe = None,
) -> tuple[mx.array, mx.array, mx.array]:
    batch, time = tokens.shape
    first = mx.zeros((batch, 1)) if expected is None else pick(expected, tokens[:, :1])
    later = pick(log_probs[:, :-1], tokens[:, 1:, None]).squeeze(2)
    if mask is None:
        expected = mx.contiguous(log_probs[:, -1])
    else:
        later, end = later * mask[:, :-1], mx.max(mask * mx.arange(1, time + 1), axis=1)
        newest = log_probs[mx.arange(batch), mx.maximum(end - 1, 0)]
        expected = mx.where(end[:, None] > 0, newest, 0 if expected is None else expected)
    own = -(first if time == 1 else mx.concatenate([first, later], axis=1))
    recent, surprises = with_history(own[:, :, None], LONGEST - 1, surprises, mask)
    windows = mx.as_strided(recent, (batch, time, LONGEST), (recent.shape[1], 1, 1))
    sums = mx.cumsum(windows, axis=-1, reverse=True)
    return pick(sums, LONGEST - mx.maximum(lengths, 1)), expected, surprises


def weigh(
    log_probs: mx.array,
    of_hidden: mx.array,
    positions: mx.array,
    lengths: mx.array,
    following: mx.array,
    evidence: mx.array,
    *scorer: mx.array,
) -> mx.array:
    from_match, from_rank, from_counts, from_network, to_weight = scorer
    k, clues = len(from_rank), map(mx.stop_gradient, (positions, lengths, evidence))
    positions, lengths, evidence, likely = (
        mx.unflatten(part, -1, (-1, k)) for part in (*clues, pick(log_probs, following))
    )
    in_bucket = (lengths[..., None] == mx.array(BUCKETS)).astype(mx.float32)
    size, distance = mx.log1p(lengths), mx.log2(mx.clip(-positions, 1, 1 << 16))
    numbers = [distance / 4 - 2, mx.sqrt(evidence), evidence / 8, size - size.mean(axis=-1, keepdims=True)]
    features = mx.concatenate([in_bucket, *(number[..., None] for number in numbers)], axis=-1)

    shared = of_hidden[..., None, :] + mx.sqrt(in_bucket.sum(axis=-2)) @ from_counts
    units = features @ from_match + from_rank + shared[..., None, :]
    units = SCORER_RATE * (units + likely[..., None] * from_network)
    units = mx.maximum(units, mx.array([0.0] * (SCORER_UNITS - 1) + [-math.inf]))
    scores = (units @ mx.concatenate([SCORER_RATE * to_weight, mx.array([[1.0]])])).squeeze(-1)

    # Text offers few examples of a phrase that is nearly as unlikely as random tokens, such as a key or a
    # code. It cannot recur by chance, so trust in it is given and not learned. The last place is no match.
    excess = evidence - chance(log_probs.shape[-1]) * lengths - 12
    least = mx.where(mx.array([True] * (k - 1) + [False]) & (excess > -4), mx.minimum(excess, 2), NEVER)
    return mx.clip(scores, least, mx.where(lengths > 0, -NEVER, NEVER)).flatten(-2)


def losses(
    logits: mx.array, targets: mx.array, log_probs: mx.array, *rest: mx.array
) -> tuple[mx.array, mx.array]:
    """The arguments from `log_probs` on are those of `weigh`."""
    log_weights, following = weigh(log_probs, *rest), rest[3]
    own = pick(log_probs, targets[..., None])
    right = mx.where(following == targets[..., None], log_weights, NEVER)
    total = mx.logsumexp(mx.concatenate([log_weights, mx.zeros_like(own)], axis=-1), axis=-1)
    return total - mx.logsumexp(mx.concatenate([right, own], axis=-1), axis=-1), -own.squeeze(-1)


def mix(log_probs: mx.array, following: mx.array, log_weights: mx.array, temp: Maybe) -> mx.array:
    if temp is not None:
        return temp * mix(log_softmax(log_probs / temp), following, log_weights, None)
    likely = pick(log_probs, following)
    gains = mx.exp(mx.minimum(log_weights - likely, MOST_GAIN))
    places = mx.arange(0, log_probs.size, log_probs.shape[-1]).reshape(*gains.shape[:-1], 1)
    places = mx.stop_gradient(places + following)
    gained = mx.zeros(log_probs.size).at[places].add(gains)
    total = (gains * mx.exp(likely)).sum(axis=-1, keepdims=True)
    if log_probs.size < SMALLEST:
        return log_probs + mx.log1p(gained.reshape(log_probs.shape)) - mx.log1p(total)
    # A CPU takes logarithms one at a time, so only the proposed tokens get one, shared among their matches.
    rises = mx.log1p(gained[places]) * mx.stop_gradient(gains / mx.maximum(gained[places], 1e-30))
    return (log_probs - mx.log1p(total)).flatten().at[places].add(rises).reshape(log_probs.shape)
