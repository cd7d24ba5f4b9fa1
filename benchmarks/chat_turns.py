"""How soon a late turn starts, and the server's memory over many long prompts.

    python -m benchmarks.chat_turns [--quick]

The model is the `tiny` preset with random weights, held to writing letters.
"""

import argparse
import contextlib
import http.client
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import mlx.core as mx
import psutil

import mlx_triple
from benchmarks.common import hardware, publish_table, save_result
from mlx_triple import runs
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.generation.chat import Conversation
from mlx_triple.serving import Server

TEXT = " ".join("".join(topics.values()).split())
TURNS, TURN_BYTES, REPLY_TOKENS = 50, 60, 40
PROMPTS, PROMPT_BYTES, LIMIT = 100, 10_000, 16_000_000
PAUSE = 0.05  # seconds that the server's user takes to type a turn
LETTERS = dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz ", 50)
draw = random.Random(0)


def passage(length: int) -> str:
    start = draw.randrange(len(TEXT) - length)
    return TEXT[start : start + length]


def chat_starts(conversation: Conversation) -> list[float]:
    """For each turn, the seconds from the user's line to the reply's first character."""
    conversation.reset()
    seconds = []
    for _ in range(TURNS):
        text, times = passage(TURN_BYTES), [time.perf_counter()]
        conversation.say(text, lambda _, times=times: times.append(time.perf_counter()))
        seconds.append(times[1] - times[0])
    return seconds


def stream(server: Server, path: str, body: dict) -> Iterator[dict]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.server_port)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": True}))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])["choices"][0]


def server_starts(server: Server) -> list[float]:
    seconds, messages = [], []
    for _ in range(TURNS):
        messages.append({"role": "user", "content": passage(TURN_BYTES)})
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0.8, "logit_bias": LETTERS}
        time.sleep(PAUSE)
        start = time.perf_counter()
        choices = stream(server, "/v1/chat/completions", body)
        pieces = [(choice["delta"]["content"], time.perf_counter()) for choice in choices]
        seconds.append(next(moment for text, moment in pieces if text) - start)
        messages.append({"role": "assistant", "content": "".join(text for text, _ in pieces)})
    return seconds


def server_memory(server: Server, prompts: int) -> list[dict]:
    rows = []
    for count in range(1, prompts + 1):
        list(stream(server, "/v1/completions", {"prompt": passage(PROMPT_BYTES), "max_tokens": 2}))
        rows.append(
            {
                "prompts": count,
                "cache_bytes": server.engine.decoder.cache.nbytes,
                "mlx_bytes": mx.get_active_memory(),
                "resident_bytes": psutil.Process().memory_info().rss,
            }
        )
    return rows


@contextlib.contextmanager
def serving(run: str) -> Iterator[Server]:
    with Server(run, port=0, prompt_cache_bytes=LIMIT) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run that publishes nothing")
    quick = parser.parse_args().quick
    repeats, prompts = (1, 4) if quick else (9, PROMPTS)

    mx.random.seed(0)
    model, tokenizer = mlx_triple.build_model("triple"), load_tokenizer("byte").with_chat(True)
    with tempfile.TemporaryDirectory() as run:
        runs.save_model(run, model, tokenizer)
        # A first conversation builds the kernels.
        conversation = Conversation(model, tokenizer, max_tokens=REPLY_TOKENS, logit_bias=LETTERS)
        times = {"chat": [chat_starts(conversation) for _ in range(repeats + 1)][1:]}
        del conversation
        with serving(run) as server:
            memory = server_memory(server, prompts)
            times["serve"] = [server_starts(server) for _ in range(repeats)]

    starts = {
        name: [1e3 * statistics.median(turn) for turn in zip(*runs_, strict=True)]
        for name, runs_ in times.items()
    }
    turn_rows = [
        (f"`{name}`", f"{ms[0]:.1f}", f"{ms[1]:.1f}", f"{ms[-1]:.1f}", f"{ms[-1] / ms[0]:.2f}")
        for name, ms in starts.items()
    ]
    memory_rows = [
        (row["prompts"], *(f"{row[key] / 1e6:.1f}" for key in ("cache_bytes", "mlx_bytes", "resident_bytes")))
        for row in (memory[0], *memory[prompts // 4 - 1 :: prompts // 4])
    ]
    if quick:
        print(*turn_rows, *memory_rows, sep="\n")
        return
    save_result("chat_turns", {"start_ms": starts, "limit_bytes": LIMIT, "memory": memory})
    publish_table(
        "generation.md",
        "chat-turns",
        [hardware(), "Turn 1, ms", "Turn 2, ms", "Turn 50, ms", "Turn 50 ÷ turn 1"],
        turn_rows,
    )
    publish_table(
        "serving.md", "server-memory", ["Prompts", "Cache, MB", "MLX, MB", "Process, MB"], memory_rows
    )


if __name__ == "__main__":
    main()
