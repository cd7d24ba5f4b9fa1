"""`triple` in float64, a token at a time, from docs/models.md and docs/lookup.md."""

import numpy as np

BUCKETS = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def norm(x, weight=1, eps=1e-5):
    return x / np.sqrt(np.mean(x * x) + eps) * weight


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def network(w, config, text):
    """The final hidden state at each position."""
    stream, heads, size = [w["embed.weight"][token] for token in text], config.heads, config.state_dim
    for layer in range(config.layers):
        own = {
            name.split(".", 2)[2]: value for name, value in w.items() if name.startswith(f"layers.{layer}.")
        }
        s, pairs, normed = np.zeros((heads, size)), np.zeros((heads, size, size)), [0, 0]
        for t, x in enumerate(stream):
            projected, y = (own["mixer.project.weight"] @ norm(x, own["norm.weight"])).reshape(heads, -1), []
            for head, row in enumerate(projected):
                a, b, l, r = np.tanh(row[:-2]).reshape(4, size)
                lam, gamma = sigmoid(row[-2:] + own["mixer.gate_bias"][head])
                pairs[head] = gamma * pairs[head] + (1 - gamma) * np.outer(s[head], b)
                s[head] = lam * s[head] + (1 - lam) * a
                y.extend(r * (l @ pairs[head]))
            x = x + own["mixer.out.weight"] @ y
            normed.append(norm(x, own["ffn_norm.weight"]))
            u = sum(tap * earlier for tap, earlier in zip(own["conv.taps"], normed[-3:], strict=True))
            gate = own["ffn.gate.weight"] @ u
            stream[t] = x + own["ffn.down.weight"] @ (own["ffn.up.weight"] @ u * gate * sigmoid(gate))
    return [norm(x, w["final_norm.weight"]) for x in stream]


def with_token_lookup(w, config, text, hidden):
    embed, before, out = w["embed.weight"], 0, []
    for t, state in enumerate(hidden):
        query = norm(w["retrieval.query.weight"] @ embed[text[t]], eps=0)
        keys = [norm(w["retrieval.key.weight"] @ embed[token], eps=0) for token in text[:t]]
        scores = [np.exp(w["retrieval.log_temperature"][0]) * query @ key / len(key) for key in keys]
        best = sorted(range(t), key=lambda j: (scores[j], j))[-config.top_k :]
        mean = (
            softmax(np.array([scores[j] for j in best])) @ embed[[text[j + 1] for j in best]]
            if t
            else 0 * state
        )
        found = w["retrieval.value.weight"] @ mean
        amount, lag = sigmoid(w["retrieval.gate.weight"] @ state + w["retrieval.gate.bias"])
        out.append(state + amount * norm((1 - lag) * found + lag * before, w["retrieval.norm.weight"]))
        before = found
    return out


def matches_of(text, t, config):
    """(length, distance, token), best first."""
    found = []
    for j in range(max(0, t - config.history), t):
        fitting = [n for n in BUCKETS if n <= j + 1 and text[j + 1 - n : j + 1] == text[t + 1 - n : t + 1]]
        found += [(max(fitting), t - j, text[j + 1])] if fitting else []
    return sorted(found, key=lambda match: (-match[0], match[1]))


def with_phrase_lookup(w, config, text, hidden, probs, surprises):
    k, own, out = config.matches, {name.removeprefix("phrases."): 3 * value for name, value in w.items()}, []
    for t, p in enumerate(probs):
        places = dict(enumerate(matches_of(text, t, config)[: k - 1]))
        for _, distance, token in matches_of(text, t - 1, config)[:1]:
            places[k - 1] = (1, distance + 1, token)
        lengths = [length for length, _, _ in places.values()]
        counts = np.sqrt([lengths.count(bucket) for bucket in BUCKETS])
        mixed = p.copy()
        for rank, (length, distance, token) in places.items():
            evidence = sum(surprises[t + 1 - length : t + 1])
            numbers = [np.log2(min(distance, 2**16)) / 4 - 2, np.sqrt(evidence), evidence / 8]
            numbers.append(np.log1p(length) - np.log1p(lengths).sum() / k)
            units = (
                np.concatenate([np.equal(BUCKETS, length), numbers]) @ own["from_match"]
                + own["from_rank"][rank]
            )
            units += hidden[t] @ own["from_hidden"] + counts @ own["from_counts"]
            units += np.log(p[token]) * own["from_network"][0]
            score = np.maximum(units[:-1], 0) @ own["to_weight"][:, 0] + units[-1]
            excess = evidence - max(2, np.log(len(p)) - 3.5) * length - 12
            mixed[token] += np.exp(max(score, min(excess, 2)) if rank < k - 1 and excess > -4 else score)
        out.append(mixed / mixed.sum())
    return out


def log_probs(w, config, text, frozen=None):
    """(T, vocabulary). Surprises carry no gradient, so finite differences take them from `frozen`."""

    def run(w):
        hidden = network(w, config, text)
        if config.query == "token":
            hidden = with_token_lookup(w, config, text, hidden)
        return hidden, [softmax(w["embed.weight"] @ state) for state in hidden]

    hidden, probs = run(w)
    if config.phrase_lookup:
        expected = run(frozen)[1] if frozen else probs
        surprises = [0, *(-np.log(p[token]) for p, token in zip(expected, text[1:], strict=False))]
        probs = with_phrase_lookup(w, config, text, hidden, probs, surprises)
    return np.log(probs)
