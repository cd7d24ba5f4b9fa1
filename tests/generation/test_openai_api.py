"""The values in the server's replies, as OpenAI's client reads them."""

import random
import time

import mlx.core as mx
import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion

import mlx_triple
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.generation.batch import Draw
from mlx_triple.serving import Server
from mlx_triple.serving.replies import pieces
from tests.generation.servers import connect, running, serving
from tests.generation.support import TEXT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

USER = [{"role": "user", "content": "Colour of plum?"}]


@pytest.fixture(scope="module")
def client(run_of):
    with serving(run_of(chat=True)) as client:
        yield client


def chat(client, messages=USER, **options):
    return client.chat.completions.create(**{"model": "any", "max_tokens": 8, **options}, messages=messages)


def text_of(client, messages=USER, **options):
    return chat(client, messages, **options).choices[0].message.content


@pytest.mark.parametrize("sampling", [{}, {"temperature": 2, "seed": 1}], ids=["greedy", "hot"])
def test_logprobs_are_the_models_own_for_the_tokens_of_the_text(client, run_of, sampling):
    reply = chat(client, logprobs=True, top_logprobs=20, **sampling)
    ChatCompletion.model_validate(reply.model_dump())
    entries = reply.choices[0].logprobs.content
    tokens = [entry.bytes[0] for entry in entries if entry.bytes]
    assert bytes(tokens).decode(errors="replace") == reply.choices[0].message.content
    assert [entry.token for entry in entries] == [chr(b) if b < 128 else f"\\x{b:02x}" for b in tokens]
    model, tokenizer = mlx_triple.load(run_of(chat=True))
    logits = model(mx.array([tokenizer.encode_chat(USER) + tokens[:-1]]))[0, -8:]
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    for entry, token, row in zip(entries, tokens, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(np.sort(row)[:-21:-1], abs=1e-3)
        assert entry.top_logprobs[0].bytes == [row.argmax()]
    chunks = chat(client, logprobs=True, top_logprobs=20, stream=True, **sampling)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content] == entries
    bare = chat(client, logprobs=True, **sampling).choices[0].logprobs.content
    assert bare == [entry.model_copy(update={"top_logprobs": []}) for entry in entries]


def test_completions_take_a_number_of_logprobs(client):
    choice = client.completions.create(model="any", prompt="It", max_tokens=6, logprobs=2).choices[0]
    scores = choice.logprobs
    assert ("".join(scores.tokens), scores.text_offset) == (choice.text, list(range(6)))
    for token, logprob, top in zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True):
        assert len(top) == 2 and top[token] == logprob == max(top.values())


def test_a_stream_adds_up_to_the_whole_reply(client):
    options = {"model": "any", "messages": USER, "max_tokens": 8, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    whole = chat(client)
    (choice,) = streamed.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == whole.choices[0].message.content
    assert (streamed.usage.completion_tokens, streamed.usage.total_tokens) == (8, whole.usage.total_tokens)


def test_a_developer_is_the_system_and_an_unknown_role_is_refused(client):
    replies = [
        chat(client, [{"role": role, "content": "Be brief."}, *USER]) for role in ("system", "developer")
    ]
    assert replies[0].choices == replies[1].choices
    assert replies[1].usage.prompt_tokens == chat(client).usage.prompt_tokens + len("system:\nBe brief.\n")
    with pytest.raises(openai.BadRequestError, match="assistantassistant"):
        chat(client, [*USER, {"role": "assistantassistant", "content": "So."}, *USER])


def test_its_own_empty_reply_is_taken_back_as_history(client):
    empty = chat(client, stop=[text_of(client)[0]], logprobs=True).choices[0]
    assert (empty.message.content, empty.finish_reason, empty.logprobs.content) == ("", "stop", [])
    as_null = {"role": "assistant", "content": None}
    assert text_of(client, [*USER, empty.message, *USER]) == text_of(client, [*USER, as_null, *USER])


def test_fields_that_ask_for_nothing_new_are_accepted(client):
    neutral = {"n": 1, "response_format": {"type": "text"}, "user": "me", "store": False, "tools": []}
    assert text_of(client, **neutral, seed=None) == text_of(client) == text_of(client, temperature=1, top_p=0)
    assert chat(client, max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3
    assert text_of(client, logit_bias={"120": 100}) == "x" * 8


def test_a_warm_cache_changes_neither_text_nor_logprobs(client, run_of):
    history = [{"role": "user", "content": TEXT[:50]}, {"role": "assistant", "content": TEXT[50:90]}, *USER]
    penalty = {"repetition_penalty": 3, "repetition_context_size": 500}
    options = {"logprobs": True, "top_logprobs": 3, "extra_body": penalty}
    chat(client, [*history[:2], {"role": "user", "content": "Another's secret"}])
    warm = chat(client, history, **options)
    with serving(run_of(chat=True), prompt_cache_bytes=0) as uncached:
        cold = [chat(uncached, history, **options) for _ in range(2)][1]
    assert warm.usage.prompt_tokens_details.cached_tokens > 90
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.choices == cold.choices


def test_a_request_without_a_seed_does_not_inherit_one(client):
    def after_a_seed():
        text_of(client, temperature=1, seed=5)
        return text_of(client, temperature=2, max_tokens=24)

    assert after_a_seed() != after_a_seed()


def test_streamed_pieces_are_the_text_before_the_first_stop_string():
    draw, tokenizer = random.Random(0), load_tokenizer("byte")
    for _ in range(300):
        text = "".join(draw.choices("abé", k=draw.randrange(1, 12)))
        stops = ["".join(draw.choices("abé", k=3)) for _ in range(draw.randrange(3))]
        data = text.encode()
        draws = [Draw(None, b, "length" if i == len(data) else None, [(b, 0)]) for i, b in enumerate(data, 1)]
        parts = list(pieces(draws, tokenizer, stops))
        found = [text.index(stop) for stop in stops if stop in text]
        expected = text[: min(found, default=None)]
        assert "".join(part.text for part in parts) == expected
        assert bytes(token.scores[0][0] for part in parts for token in part.tokens) == expected.encode()
        assert [part.finish_reason for part in parts if part.finish_reason] == ["stop" if found else "length"]


@pytest.mark.parametrize("tokenizer", ["byte", "minimind"])
def test_an_idle_server_reads_its_reply_and_the_next_turn_is_the_uncached_one(run_of, tokenizer):
    run, options = run_of("triple", tokenizer, chat=True), {"logprobs": True, "max_tokens": 20}
    with running(Server(run, port=0)) as server, connect(server.url) as client:
        decoder = server.engine.decoder
        reply = text_of(client, max_tokens=20)
        history = [*USER, {"role": "assistant", "content": reply}, {"role": "user", "content": "And?"}]
        ids = decoder.tokenizer.encode_chat(history)
        turn_ends = [end for end, token in enumerate(ids, 1) if token in decoder.tokenizer.stop_ids]
        reply_end = turn_ends[-1 if tokenizer == "byte" else -2]  # the plain template closes only replies
        for _ in range(1000):
            if decoder.read(ids).cached >= reply_end:
                break
            time.sleep(0.01)
        warm = chat(client, history, **options)
    with serving(run, prompt_cache_bytes=0) as uncached:
        cold = chat(uncached, history, **options)
    assert warm.usage.prompt_tokens_details.cached_tokens == reply_end
    assert warm.choices == cold.choices


def test_mlx_lms_own_defaults_and_its_zero_for_the_whole_text_are_accepted(client):
    assert text_of(client, extra_body={"top_logprobs": -1, "draft_model": "default_model"}) == text_of(client)
    long = [{"role": "user", "content": bytes(range(1, 120)).decode()}]
    for name in ("repetition", "presence", "frequency"):
        whole, wide, narrow = (
            text_of(client, long, extra_body={f"{name}_penalty": 50, f"{name}_context_size": size})
            for size in (0, 1000, 1)
        )
        assert whole == wide != narrow
