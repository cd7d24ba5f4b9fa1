"""Kept states, and rows that join and leave a batch."""

import io
import random

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlx_triple
from mlx_triple import UserError
from mlx_triple.generation import Sampling, complete
from mlx_triple.generation.batch import Row
from mlx_triple.generation.decoder import Decoder
from mlx_triple.generation.prompts import PromptCache
from tests.generation.support import TEXT


def scored(decoder, ids):
    """Three greedy tokens with their exact log-probabilities, and how much of the prompt was cached."""
    reading = decoder.read(ids)
    batch = decoder.start(ids, reading, [Row(Sampling(temp=0), 3, (), alternatives=2)], 0)
    return [batch.step()[0].scores for _ in range(3)], reading.cached


@pytest.mark.parametrize("arch", ["triple", "gated-hybrid", "transformer-modern"])
def test_a_cached_prompt_gives_the_same_bits(run_of, arch):
    model, tokenizer = mlx_triple.load(run_of(arch))
    warm, cold = (Decoder(model, tokenizer, None, kept, 40) for kept in (PromptCache(model), None))
    draw, ids, reused = random.Random(0), [], 0
    for _ in range(10):
        ids = ids[: draw.randrange(60, 140)] + draw.choices([*b"abc d" * 5, tokenizer.eos_id], k=40)
        scores, cached = scored(warm, ids)
        assert scores == scored(cold, ids)[0]
        reused += cached
    assert reused > 200


def test_the_cache_keeps_to_its_limit_and_drops_the_least_recently_used(run_of):
    model, tokenizer = mlx_triple.load(run_of())

    def cached(cache, start):
        options = {"max_tokens": 1, "prefill_step_size": 32, "cache": cache}
        return complete(model, tokenizer, TEXT[start:][:40], **options).cached_tokens

    one = PromptCache(model)
    cached(one, 0)
    cache = PromptCache(model, 2 * one.nbytes)
    assert [cached(cache, start) for start in (0, 1, 0, 2, 0, 1)] == [0, 0, 32, 0, 32, 0]
    assert cache.nbytes == cache.max_bytes
    mx.synchronize()
    before = mx.get_active_memory()
    del cache
    assert before - mx.get_active_memory() <= 2 * one.nbytes


@pytest.mark.parametrize("arch", ["triple", "transformer-plus-triple"])
def test_a_saved_state_continues_with_the_uncached_result(run_of, tmp_path, arch):
    model, tokenizer = mlx_triple.load(run_of(arch))
    cache, file = PromptCache(model), tmp_path / "book.safetensors"
    complete(model, tokenizer, TEXT[:100], max_tokens=1, cache=cache, prefill_step_size=32)
    cache.save(file)
    model, _ = mlx_triple.load(run_of(arch))
    ids = tokenizer.encode_prompt(TEXT[:100] + "Chapter 2")
    expected, _ = scored(Decoder(model, tokenizer, None, None, 32), ids)
    assert scored(Decoder(model, tokenizer, None, PromptCache.load(file, model), 32), ids) == (expected, 96)
    with pytest.raises(UserError, match="for this model"):
        complete(model, tokenizer, cache=cache)
    with pytest.raises(UserError, match="not a prompt cache"):
        PromptCache.load(run_of(arch) / "model.safetensors", model)
    model.embed.weight *= 2
    with pytest.raises(UserError, match="other weights"):
        PromptCache.load(file, model)


@pytest.mark.parametrize("arch", ["triple", "transformer", "transformer-modern"])
def test_rows_that_join_and_leave_give_what_each_gives_alone_and_leave_no_graph(run_of, arch):
    model, tokenizer = mlx_triple.load(run_of(arch))
    decoder, batch, tokens, expected = Decoder(model, tokenizer), None, {}, {}

    def step():
        for draw in batch.step():
            tokens[draw.row].append(draw.token)

    for index, (length, limit) in enumerate([(30, 9), (0, 3), (70, 12), (5, 1), (0, 8)]):
        ids, options = tokenizer.encode_prompt(TEXT[100 * index :][:length]), {"temp": 0}
        options["repetition_penalty"] = 1 + index % 2
        row = Row(Sampling(**options), limit, ())
        tokens[row] = []
        expected[row] = complete(model, tokenizer, ids, max_tokens=limit, **options).samples[0].tokens
        started = decoder.start(ids, decoder.read(ids), [row], 0)
        if batch:
            batch.extend(started)
        batch = batch or started
        step()
    step()
    state, graph = tree_flatten([part.state for part in batch._cache]), io.StringIO()
    mx.synchronize()
    mx.export_to_dot(graph, *(leaf for _, leaf in state if isinstance(leaf, mx.array)))
    assert "rectangle" not in graph.getvalue()  # which is how an operation is drawn
    while batch.rows:
        step()
    assert tokens == expected
