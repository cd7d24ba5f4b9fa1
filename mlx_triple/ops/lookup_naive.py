"""The phrase lookup after its search, for one position at a time, in float64."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from .lookup_plain import BUCKETS, NEVER, SCORER_RATE


def evidence(log_probs: ndarray, text: ndarray, t: int, length: int) -> float:
    """Of a match of this length at position t. The first token of a text is no surprise."""
    return -sum(log_probs[j - 1, text[j]] for j in range(max(t + 1 - max(length, 1), 1), t + 1))


def weigh(
    log_probs: ndarray, of_hidden: ndarray, matches: ndarray, evidence: ndarray, scorer: Sequence[ndarray]
) -> ndarray:
    """The log-weights of k matches, each a row (position, length, token)."""
    from_match, from_rank, from_counts, from_network, to_weight = (SCORER_RATE * part for part in scorer)
    lengths, out = matches[:, 1], np.full(len(matches), NEVER)
    common = SCORER_RATE * of_hidden + np.sqrt([sum(lengths == bucket) for bucket in BUCKETS]) @ from_counts
    for rank in np.flatnonzero(lengths):
        (position, length, token), proof = matches[rank], evidence[rank]
        distance, size = np.log2(min(max(-position, 1), 1 << 16)), np.log1p(length) - np.log1p(lengths).mean()
        features = [*np.equal(BUCKETS, length), distance / 4 - 2, np.sqrt(proof), proof / 8, size]
        units = common + features @ from_match + from_rank[rank] + log_probs[token] * from_network[0]
        out[rank] = np.maximum(units[:-1], 0) @ to_weight[:, 0] + units[-1]
        excess = proof - max(2, np.log(len(log_probs)) - 3.5) * length - 12
        if rank < len(matches) - 1 and excess > -4:
            out[rank] = max(out[rank], min(excess, 2))
    return out


def mix(log_probs: ndarray, following: ndarray, log_weights: ndarray, temp: float = 1.0) -> ndarray:
    mass = np.exp(log_probs / temp - np.logaddexp.reduce(log_probs / temp))
    for token, log_weight in zip(following, log_weights, strict=True):
        mass[token] += np.exp(log_weight)
    return temp * np.log(mass / mass.sum())
