"""A server on a free loopback port, and the official client for it."""

import contextlib
import threading

import openai

from mlx_triple.serving import Server


@contextlib.contextmanager
def running(server):
    with server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def connect(url):
    # A proxy from the environment must not see these requests.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)


@contextlib.contextmanager
def serving(run, **options):
    with running(Server(run, port=0, **options)) as server, connect(server.url) as client:
        yield client
