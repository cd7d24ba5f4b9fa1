"""From logits to tokens, with mlx-lm's filters and penalties.

Its samplers draw from MLX's global state, which would tie one request's text to another's. These draw the
same numbers from a key.
"""

from collections.abc import Sequence

import mlx.core as mx

from .sampling import Sampling


def penalise(logits: mx.array, sampling: Sampling, seen: list[int], latest: mx.array, drawn: int) -> mx.array:
    """One row's logits (1, V). The text so far is `seen` and then `latest` (1,); `drawn` of it is reply."""
    from mlx_lm.sample_utils import make_logits_processors

    repetition = sampling.repetition_context_size * (sampling.repetition_penalty not in (0, 1))
    presence = (sampling.presence_context_size or drawn) * bool(sampling.presence_penalty)
    frequency = (sampling.frequency_context_size or drawn) * bool(sampling.frequency_penalty)
    earlier = max(repetition, presence, frequency, 1) - 1
    tokens = mx.concatenate([mx.array(seen[-earlier:] if earlier else [], latest.dtype), latest])
    for process in make_logits_processors(
        {int(token): float(bias) for token, bias in (sampling.logit_bias or {}).items()},
        float(sampling.repetition_penalty) if repetition else None,
        repetition,
        float(sampling.presence_penalty) if presence else None,
        presence,
        float(sampling.frequency_penalty) if frequency else None,
        frequency,
    ):
        logits = process(tokens, logits)
    return logits


def penalises(sampling: Sampling) -> bool:
    added = sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias
    return bool(added) or sampling.repetition_penalty not in (0, 1)


def reach(sampling: Sampling) -> int:
    """How many of the prompt's tokens a penalty can count."""
    sizes = (sampling.presence_context_size or 0, sampling.frequency_context_size or 0)
    return max(sampling.repetition_context_size, *sizes)


def choose(
    logits: mx.array, sampling: Sampling, key: mx.array, spared: Sequence[int], compiled: bool
) -> tuple[mx.array, mx.array]:
    """A token for each row of `logits` (B, V), and the next key. XTC never drops the ids in `spared`."""
    scores, size = logits - mx.logsumexp(logits, axis=-1, keepdims=True), logits.shape[-1]
    if not sampling.temperature:
        return mx.argmax(scores, axis=-1), key
    if 0 < sampling.top_p < 1:
        from mlx_lm.sample_utils import apply_top_p

        # As a number it would be built into the kernel, and each new value would run a compiler.
        scores = apply_top_p(scores, mx.array(float(sampling.top_p)))  # type: ignore[arg-type]
    if sampling.min_p:
        from mlx_lm.sample_utils import apply_min_p

        scores = apply_min_p(scores, float(sampling.min_p), int(min(sampling.min_tokens_to_keep, size)))
    if sampling.xtc_probability:
        key, coin = mx.random.split(key)
        shares = mx.softmax(scores, axis=-1)
        top = shares > mx.where(shares > sampling.xtc_threshold, shares, mx.inf).min(axis=-1, keepdims=True)
        top[:, list(spared)] = False
        scores = mx.where(top & (mx.random.uniform(key=coin) <= sampling.xtc_probability), -mx.inf, scores)
    if 0 < sampling.top_k < size:
        from mlx_lm.sample_utils import apply_top_k

        scores = apply_top_k(scores, int(sampling.top_k))
    return (_compiled_draw if compiled else _draw)(
        scores, mx.array(1 / sampling.temperature, scores.dtype), key
    )


def _draw(scores: mx.array, sharpness: mx.array, key: mx.array) -> tuple[mx.array, mx.array]:
    key, noise = mx.random.split(key)
    return mx.random.categorical(scores * sharpness, key=noise), key


_compiled_draw = mx.compile(_draw)
