"""The official client against a server that each fixture starts on a free loopback port."""

import contextlib
import http.client
import json
import logging
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import openai
import pytest

import mlx_triple
from mlx_triple import UserError, runs
from mlx_triple.generation import generate
from mlx_triple.generation.prompts import Reading
from mlx_triple.serving import Server
from tests.generation.servers import connect, running, serving
from tests.generation.support import TABLE, TEXT, Scripted

NEW = 12

# The client marks the plain completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(run_of):
    with serving(run_of(), allowed_origins=["https://friend.example"]) as client:
        yield client


def ask(client, prompt, stream=False, **options):
    reply = client.completions.create(
        **{"model": "any", "max_tokens": NEW, **options}, prompt=prompt, stream=stream
    )
    return "".join(part.choices[0].text for part in (reply if stream else [reply]))


def chat(client, messages, stream=False):
    reply = client.chat.completions.create(model="any", messages=messages, max_tokens=NEW, stream=stream)
    if stream:
        return "".join(part.choices[0].delta.content or "" for part in reply)
    return reply.choices[0].message.content


def local(run, prompt, **options):
    return generate(*mlx_triple.load(run), prompt, **{"temp": 0, "max_tokens": NEW, **options})


def raw(client, method, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


@pytest.mark.parametrize("stream", [False, True])
def test_replies_are_the_text_of_generate(client, run_of, stream):
    for prompt in ("", "a", "字 </s>"):
        assert ask(client, prompt, stream) == local(run_of(), prompt)
    assert ask(client, "a", stream, temperature=0.8, seed=3) == local(run_of(), "a", temp=0.8, seed=3)
    assert chat(client, [{"role": "user", "content": "hi"}], stream) == local(run_of(), "hi")


def test_a_chat_run_applies_its_template_to_chats_alone(run_of):
    run = run_of(chat=True)
    turn = {"role": "user", "content": "Why?"}
    with serving(run) as client:
        assert chat(client, [turn]) == chat(client, [turn], stream=True) == local(run, "Why?")
        assert ask(client, "Why?") == local(run, "Why?", ignore_chat_template=True)
        ids = [257, *b"user:\nWhy?\nassistant:\nSo.", 258, *b"user:\nWhy?\nassistant:\n"]
        assert chat(client, [turn, {"role": "assistant", "content": "So."}, turn]) == local(run, ids)


@pytest.mark.parametrize("arch", ["triple", "transformer", "transformer-modern"])
def test_eight_concurrent_requests_give_what_each_gives_alone(run_of, arch):
    prompts = [TEXT[300 * index :][:length] for index, length in enumerate((0, 1, 2, 7, 30, 64, 100, 170))]
    alone = [local(run_of(arch), prompt) for prompt in prompts]
    with serving(run_of(arch)) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: ask(client, prompt, len(prompt) % 2 == 1), prompts)) == alone
        assert [ask(client, prompt) for prompt in prompts] == alone


def test_a_prompt_that_is_cached_whole_is_answered(client, run_of):
    for prompt in ("cached", "cache", "cached" + ask(client, "cached")):
        assert ask(client, prompt) == ask(client, prompt, seed=1) == local(run_of(), prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_spaces_odd_bytes_and_stop_strings(monkeypatch, tokenizer_named, stream):
    tokenizer = tokenizer_named("sentencepiece")
    ids = {tokenizer.token_bytes(token): token for token in range(tokenizer.vocab_size)}
    script = [b" the", b"\0", b"\xff", b"\xc3", b"\xa9", b"ing", b"\xf0"]
    model = Scripted([ids[piece] for piece in script], tokenizer)
    monkeypatch.setattr(runs, "load", lambda _: (model, tokenizer))
    with serving("any") as client:
        assert ask(client, "", stream) == " the\0\ufffdéing\ufffd"
        assert ask(client, "", stream, max_tokens=4) == " the\0\ufffd\ufffd"
        assert ask(client, "", stream, stop=["zz", "éi"]) == " the\0\ufffd"
        assert ask(client, "", stream, stop="ingot", max_tokens=6) == " the\0\ufffdéing"
        for options, reason in (({}, "stop"), ({"stop": "h"}, "stop"), ({"max_tokens": 2}, "length")):
            reply = client.completions.create(model="any", prompt="", **options)
            assert reply.choices[0].finish_reason == reason


def test_a_request_past_the_position_table_is_refused_and_hurts_no_other(run_of):
    run, nearly_full = run_of("transformer"), "a" * (TABLE - 6)
    with serving(run) as client, ThreadPoolExecutor(1) as pool:
        other = pool.submit(ask, client, "b", max_tokens=60)
        for prompt in (nearly_full, "a" * TABLE):
            with pytest.raises(openai.BadRequestError, match=f"position table of {TABLE}"):
                ask(client, prompt, stream=True)
        assert ask(client, nearly_full, max_tokens=None) == local(run, nearly_full, max_tokens=5)
        assert other.result() == local(run, "b", max_tokens=60)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"259": 1}},
        {"logit_bias": {"1": None}},
        {"xtc_threshold": 0.9, "xtc_probability": 0.5},
        {"temperature": float("nan")},
        {"seed": -1},
        {"stop": [1]},
        {"stop": 1},
        {"n": 2},
        {"prompt": ["a", "b"]},
        {"prompt": [259]},
        {"prompt": None},
        {"repetition_penalty": 2, "repetition_context_size": 10**30},
        {"presence_penalty": float("nan")},
        {"adapters": "folder"},
        {"draft_model": "folder"},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function"}]},
        {"tool_choice": "required"},
        {"echo": True},
        {"suffix": "end"},
        {"best_of": 2},
        {"logprobs": 21},
        {"top_logprobs": 2},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"top_p": "1"},
        {"temperature": 10**400},
        {"stream": "yes"},
        {"stream_options": {"include_obfuscation": True}},
        {"prompt": "\ud83d"},
        {"temprature": 1},
    ],
    ids=lambda fields: ascii(fields)[:50],
)
def test_a_bad_field_is_refused_by_name_and_the_server_goes_on(client, fields):
    status, _, body = raw(client, "POST", "/v1/completions", {"prompt": "a", "temperature": 0.8, **fields})
    assert status == 400 and any(name in json.loads(body)["error"]["message"] for name in fields)
    assert ask(client, "a", max_tokens=1)


def test_bad_bodies_are_refused(client):
    assert raw(client, "POST", "/v1/completions", b'{"prompt": "\xff"}')[0] == 400
    assert raw(client, "POST", "/v1/completions", **{"Content-Length": str(2**40)})[0] == 413
    assert raw(client, "POST", "/v1/chat/completions", {"messages": ["hi"]})[0] == 400
    for body in (b"[" * 100_000, b"[]", b"", b'{"seed": ' + b"9" * 5000 + b"}"):
        assert raw(client, "POST", "/v1/completions", body)[0] == 400
    assert raw(client, "POST", "/v1/embeddings", {})[0] == raw(client, "GET", "/v1/files")[0] == 404


def test_escape_codes_in_a_request_reach_no_terminal(client, caplog, capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mlx_triple"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "mlx_triple")
    replies = [raw(client, "POST", "/v1/completions", body)[2] for body in (b"\x1b[2J", {"\x1b[2J": 1})]
    messages = [json.loads(reply)["error"]["message"] for reply in replies]
    assert "400" in caplog.text and "\x1b" not in "".join([caplog.text, *capfd.readouterr(), *messages])


def test_top_k_above_the_vocabulary_filters_nothing(client):
    options = {"temperature": 0.8, "seed": 0}
    assert ask(client, "a", **options, extra_body={"top_k": 10**6}) == ask(client, "a", **options)


def test_no_code_runs_from_the_run_or_from_a_folder_that_a_request_names(run_of, tmp_path):
    marker = tmp_path / "ran"
    for name in ("served", "other"):
        shutil.copytree(run_of(), tmp_path / name)
        (tmp_path / name / runs.MODEL_FILE).write_text(f"open({str(marker)!r}, 'w')\n{runs.MODEL_FILE_TEXT}")
    with serving(tmp_path / "served") as client:
        for name in ("other", "served"):
            reply = client.completions.create(model=str(tmp_path / name), prompt="a", max_tokens=2)
            assert reply.model == "served"
        assert [model.id for model in client.models.list()] == ["served"]
    assert not marker.exists()


def test_an_image_link_is_not_fetched(client):
    fetched = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)

    with running(HTTPServer(("127.0.0.1", 0), Recorder)) as site:
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{site.server_port}/a.png"}}
        with pytest.raises(openai.BadRequestError, match="text"):
            chat(client, [{"role": "user", "content": [image]}])
    assert not fetched


def test_only_loopback_and_allowed_pages_get_in(client):
    assert client.base_url.host == "127.0.0.1"
    body = {"prompt": "a", "max_tokens": 1}
    for method in ("POST", "OPTIONS"):
        status, headers, _ = raw(client, method, "/v1/completions", body, Origin="https://page.example")
        assert status == 403 and "Access-Control-Allow-Origin" not in headers
    assert raw(client, "GET", "/v1/models", Host="page.example:8080")[0] == 403
    assert raw(client, "GET", "/health", Host="localhost:8080")[0] == 200
    status, headers, _ = raw(client, "POST", "/v1/completions", body, Origin="https://friend.example")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://friend.example")


def test_an_endless_request_ends_when_its_client_leaves_or_the_server_closes(run_of):
    # With room for one, the request after it and the shutdown both wait for its end.
    endless = {"prompt": "a", "max_tokens": 10**9, "seed": 0}
    run = run_of("transformer-modern")
    with contextlib.ExitStack() as connections, serving(run, decode_concurrency=1) as client:
        leaving, staying = (http.client.HTTPConnection("127.0.0.1", client.base_url.port) for _ in range(2))
        connections.callback(staying.close)
        leaving.request("POST", "/v1/completions", json.dumps(endless))
        leaving.close()
        assert ask(client, "a", timeout=120)
        staying.request("POST", "/v1/completions", json.dumps({**endless, "stream": True}))
        assert connections.enter_context(staying.getresponse()).read(1)


def test_a_port_in_use_is_named(client, run_of):
    with pytest.raises(UserError, match=f"port {client.base_url.port}"):
        Server(run_of(), port=client.base_url.port)


def test_the_command_serves_on_loopback_to_no_page_and_stops_cleanly(run_of):
    # A shell that runs the tests in the background has told its children to ignore Ctrl-C.
    start = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from mlx_triple.cli.main import main; main()"
    )
    command = [sys.executable, "-c", start, "serve", run_of(), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            assert url.startswith("http://127.0.0.1:")
            with connect(url) as client:
                assert ask(client, "a") == local(run_of(), "a")
                assert raw(client, "GET", "/health", Origin="http://localhost:3000")[0] == 403
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 0


def test_listening_looks_up_no_host_name(run_of, monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda *_: pytest.fail("this can stall on macOS"))
    with Server(run_of(), port=0) as server:
        assert server.url == f"http://127.0.0.1:{server.server_port}/v1"


def test_a_long_prompt_holds_nobody_up_and_is_dropped_when_its_client_leaves(run_of, monkeypatch):
    pieces, begun, advance = [], threading.Event(), Reading.advance

    def counted(reading):
        pieces.append(None)
        begun.set()
        advance(reading)

    monkeypatch.setattr(Reading, "advance", counted)
    body = json.dumps({"prompt": "a" * 4_000_000, "seed": 0})
    for capacity in (2, 1):
        begun.clear()
        with serving(run_of(), decode_concurrency=capacity) as client:
            leaving = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
            leaving.request("POST", "/v1/completions", body)
            assert begun.wait(120)
            if capacity == 1:
                leaving.close()
            assert ask(client, "a", max_tokens=1)
            leaving.close()
    assert len(pieces) < 4_000_000 // 2048 // 2


def test_a_failure_in_the_model_ends_one_request_with_its_cause(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Reading, "advance", mock.Mock(side_effect=RuntimeError("out of memory")))
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="out of memory"):
                ask(client, "abc", stream)
    assert ask(client, "abc", max_tokens=1)
