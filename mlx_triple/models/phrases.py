"""How the tokens that the phrase lookup proposes join the network's prediction."""

from typing import NamedTuple

import mlx.core as mx

from ..ops import Matches, lookup
from ..ops.lookup_plain import LONGEST, NEVER


class Prediction(NamedTuple):
    """p = (network + the weights of the matches that propose a token) / (1 + all weights)."""

    network: mx.array  # (..., vocabulary): logits, and with a lookup log-probabilities
    tokens: mx.array | None = None  # (..., matches)
    log_weights: mx.array | None = None

    def without_loops(self, matches: Matches, drawn: mx.array) -> "Prediction":
        """Less the full-length matches in a sample's own last `drawn` (B, 1, 1) tokens.

        Each copy makes the next one surer, so a sample that had begun to repeat itself would never stop.
        Where it has a phrase for the third time, the prompt's matches go too: they could keep up the loop.
        """
        assert self.log_weights is not None
        full = matches.lengths == LONGEST
        own = full & (-matches.positions <= drawn)
        looping = own | (full & (own.sum(axis=-1, keepdims=True) > 1))
        return self._replace(log_weights=mx.where(looping, NEVER, self.log_weights))

    def logits(self, temp: float | mx.array = 1.0) -> mx.array:
        """For a sampler that runs at `temp`, which then sharpens the network and leaves the weights alone.

        Sharpening the mixture would make a sample copy itself. At 0 and 1 these are the plain logits.
        """
        if self.tokens is None or self.log_weights is None:
            return self.network
        tempered = temp if isinstance(temp, mx.array) else None if temp in (0, 1) else mx.array(temp)
        return lookup.mix(self.network, self.tokens, self.log_weights, tempered)
