"""The trie written out from its definition, with a dictionary entry for each node."""

import math
from collections import Counter, defaultdict

import numpy as np

MASS_FUNCTIONS = {
    "off": lambda m: 1,
    "log": lambda m: math.log(1 + m),
    "sqrt": math.sqrt,
    "linear": lambda m: m,
}


def random_corpus(seed):
    """A few short segments over a few tokens. Some are copies or periodic, so that their ends recur."""
    random = np.random.default_rng(seed)
    alphabet = random.choice(12, random.integers(1, 5), replace=False)
    segments = [random.choice(alphabet, random.integers(2, 40))]
    for _ in range(random.integers(0, 4)):
        fresh = random.choice(alphabet, random.integers(0, 12))
        choices = [fresh, np.tile(fresh[:3], 4), segments[0][random.integers(0, 5) : random.integers(0, 40)]]
        segments.append(choices[random.integers(3)])
    return segments, int(random.integers(1, 10))


class BruteTrie:
    def __init__(self, segments, depth):
        self.depth = depth
        self.next = defaultdict(Counter)
        self.through = defaultdict(list)  # node -> the windows through it, without their last target
        for segment in segments:
            tokens = tuple(map(int, segment))
            for start in range(len(tokens) - 1):
                window = tokens[start : start + depth + 1]
                for size in range(1, len(window)):
                    self.next[window[:size]][window[size]] += 1
                    self.through[window[:size]].append(window[:-1])
        self.next = dict(self.next)
        self.radix_nodes = [node for node in self.next if self._ends_chain(node)]
        self.events = [node for node in self.next if self._is_kept(node)]

    def _ends_chain(self, node):
        return len(node) == self.depth or len(self.next[node]) > 1

    def _is_kept(self, node):
        while node in self.next and not self._ends_chain(node):
            node = (*node, *self.next[node])
        return node in self.next

    def mass(self, node):
        return len(self.through.get(node, ()))

    def d_split(self, node):
        """Infinite if no prefix of the node is unique."""
        return next((size for size in range(1, len(node) + 1) if self.mass(node[:size]) <= 1), math.inf)

    def within(self, buffer):
        return [node for node in self.events if buffer is None or len(node) <= self.d_split(node) + buffer]

    def entropy(self, node):
        return -sum(n / self.mass(node) * math.log(n / self.mass(node)) for n in self.next[node].values())

    def joint(self, node, form):
        if form == "exact":
            return np.mean([self.mass(window[len(node) - 1 :]) for window in self.through[node]])
        if form == "aggregate":
            masses = [self.mass(other) for other in self.next if len(other) == self.depth + 1 - len(node)]
            return np.mean(masses or [1])
        return 1

    def terms(self, config, vocab_size):
        """{(node, next token): its coefficient in the sum of f(m)·(1 + λH/ln V)·cross-entropy}."""
        terms = {}
        for node in self.within(config.decision_buffer):
            factor = MASS_FUNCTIONS[config.mass_weight](self.mass(node) * self.joint(node, config.joint_mass))
            factor *= 1 + config.entropy_weight * self.entropy(node) / math.log(vocab_size)
            for token, count in self.next[node].items():
                terms[node, token] = factor * count / self.mass(node)
        return terms
