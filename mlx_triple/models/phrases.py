"""What the phrase lookup knows about its matches, and how their tokens join the network's prediction."""

import math
from typing import NamedTuple

import mlx.core as mx

from ..ops import Matches
from .cache import State

# The weights have a row for each bucket, so a saved model depends on these.
BUCKETS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32)
LONGEST = BUCKETS[-1]
FEATURES = len(BUCKETS) + 4
NEVER = -1e4  # the log-weight of a place without a match
# A weight is at most exp(this) times the network's probability, which keeps their ratio a float32.
MOST_GAIN = 80.0


class Clues(NamedTuple):
    """All that is known of the matches without weights. S is 1, or 2 with a context, whose k are apart."""

    tokens: mx.array  # (..., S, k): what each match proposes
    features: mx.array  # (..., S, k, FEATURES)
    counts: mx.array  # (..., S, buckets): the root of the number of matches of each length
    least: mx.array  # (..., S, k): bounds on the log-weight
    most: mx.array


class Prediction(NamedTuple):
    """p = (network + the weights of the matches that propose a token) / (1 + all weights)."""

    network: mx.array  # (..., vocabulary): logits, and with a lookup log-probabilities
    tokens: mx.array | None = None  # (..., matches)
    log_weights: mx.array | None = None

    def logits(self, temp: float | mx.array = 1.0) -> mx.array:
        """For a sampler that runs at `temp`, which then sharpens the network and leaves the weights alone.

        Sharpening the mixture would make a sample copy itself. At 0 and 1 these are the plain logits.
        """
        if self.tokens is None or self.log_weights is None:
            return self.network
        if isinstance(temp, mx.array) or temp not in (0, 1):
            return temp * self._replace(network=log_softmax(self.network / temp)).logits()
        gains = mx.exp(mx.minimum(self.log_weights - pick(self.network, self.tokens), MOST_GAIN))
        places = mx.arange(0, self.network.size, self.network.shape[-1]).reshape(*gains.shape[:-1], 1)
        gained = mx.zeros(self.network.size).at[places + self.tokens].add(gains).reshape(self.network.shape)
        total = (gains * mx.exp(pick(self.network, self.tokens))).sum(axis=-1, keepdims=True)
        return self.network + mx.log1p(gained) - mx.log1p(total)

    def losses(self, targets: mx.array) -> tuple[mx.array, mx.array]:
        """The mixture's loss at each target, and the network's own, without building the logits."""
        assert self.tokens is not None and self.log_weights is not None
        own = pick(self.network, targets[..., None])
        right = mx.where(self.tokens == targets[..., None], self.log_weights, NEVER)
        total = mx.logsumexp(mx.concatenate([self.log_weights, mx.zeros_like(own)], axis=-1), axis=-1)
        return total - mx.logsumexp(mx.concatenate([right, own], axis=-1), axis=-1), -own.squeeze(-1)


def log_softmax(logits: mx.array) -> mx.array:
    logits = logits.astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def pick(values: mx.array, ids: mx.array) -> mx.array:
    return mx.take_along_axis(values, mx.stop_gradient(ids), axis=-1)


def surprise(log_probs: mx.array, tokens: mx.array, state: State) -> mx.array:
    """(B, T): the network's loss at each input token, which is 0 for the first of a text."""
    log_probs = mx.stop_gradient(log_probs)
    time, mask, last = tokens.shape[1], state.mask, state["expected"]
    first = mx.zeros((len(tokens), 1)) if last is None else pick(last, tokens[:, :1])
    later = pick(log_probs[:, :-1], tokens[:, 1:, None]).squeeze(2)
    if mask is None:
        state["expected"] = mx.contiguous(log_probs[:, -1])
    else:
        later, end = later * mask[:, :-1], mx.max(mask * mx.arange(1, time + 1), axis=1)
        newest = log_probs[mx.arange(len(tokens)), mx.maximum(end - 1, 0)]
        state["expected"] = mx.where(end[:, None] > 0, newest, 0 if last is None else last)
    return -mx.concatenate([first, later], axis=1)


def clues(matches: Matches, k: int, surprises: mx.array, vocab_size: int, state: State) -> Clues:
    """The key feature is a match's evidence: the network's surprise at the phrase, in nats.

    A phrase that the network expected recurs by chance, and one that it did not is a name or a quotation.
    """
    positions, lengths, tokens = (mx.unflatten(part, -1, (-1, k)) for part in matches)
    recent = state.with_history("surprises", surprises[:, :, None], LONGEST - 1).squeeze(2)
    windows = recent[:, mx.arange(surprises.shape[1])[:, None] + mx.arange(LONGEST)]
    sums = mx.cumsum(windows, axis=-1, reverse=True)
    evidence = pick(sums, LONGEST - mx.maximum(matches.lengths, 1)).reshape(lengths.shape)

    in_bucket = (lengths[..., None] == mx.array(BUCKETS)).astype(mx.float32)
    size, distance = mx.log1p(lengths), mx.log2(mx.clip(-positions, 1, 1 << 16))
    numbers = [distance / 4 - 2, mx.sqrt(evidence), evidence / 8, size - size.mean(axis=-1, keepdims=True)]
    features = mx.concatenate([in_bucket, mx.stack(numbers, axis=-1)], axis=-1)

    # Text offers few examples of a phrase that is nearly as unlikely as random tokens, such as a key or a
    # code. It cannot recur by chance, so trust in it is given and not learned. The last place is no match.
    excess = evidence - max(2.0, math.log(vocab_size) - 3.5) * lengths - 12
    least = mx.where((mx.arange(k) < k - 1) & (excess > -4), mx.minimum(excess, 2), NEVER)
    most = mx.where(lengths > 0, -NEVER, NEVER)
    return Clues(tokens, features, mx.sqrt(in_bucket.sum(axis=-2)), least, most)
