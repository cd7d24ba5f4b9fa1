"""HTTP: who may ask, the routes, and replies sent whole or as events."""

from __future__ import annotations

import ipaddress
import json
import logging
import selectors
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from queue import Empty
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from ..generation.batch import Draw, Row
from ..support.terminal import printable
from . import requests
from .engine import Job
from .replies import Reply

if TYPE_CHECKING:
    from . import Server

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 << 20
POLL_SECONDS = 0.05
_IS_CHAT = {"/v1/completions": False, "/v1/chat/completions": True, "/chat/completions": True}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _GenerationError(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60  # for a client that stops sending or reading, whose reply would pile up
    disable_nagle_algorithm = True

    def parse_request(self) -> bool:
        """Let no web page in unless its origin is allowed. CORS alone would only hide the reply."""
        if not super().parse_request():
            return False
        origin = self.headers.get("Origin")
        if origin is not None and not {origin, "*"} & self.server.allowed_origins:
            self._refuse(403, f"pages from {origin} are not allowed; see --allowed-origins")
            return False
        # A page can point its own name at 127.0.0.1, and then sends no Origin with a GET.
        host = self.headers.get("Host", "localhost")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if is_loopback(self.server.server_name) and not is_loopback(name):
            self._refuse(403, f"this server answers only to localhost, not to {name}; see --host")
            return False
        self.route = self.path.partition("?")[0].rstrip("/")
        return True

    def do_OPTIONS(self) -> None:
        self._begin(204, "application/json")

    def do_GET(self) -> None:
        name, created = self.server.model_name, self.server.created
        model = {"id": name, "object": "model", "created": created, "owned_by": "mlx-triple"}
        if self.route == "/health":
            self._send(200, {"status": "ok"})
        elif self.route == "/v1/models":
            self._send(200, {"object": "list", "data": [model]})
        elif self.route.startswith("/v1/models/"):
            self._send(200, model)
        else:
            self._refuse(404, f"there is no GET {self.route}")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length")
        if length is None:
            return self._refuse(411, "Content-Length is required")
        if not (length.isdecimal() and len(length) < 20 and int(length) <= MAX_BODY_BYTES):
            return self._refuse(413, f"Content-Length must be from 0 to {MAX_BODY_BYTES}")
        data, decoder = self.rfile.read(int(length)), self.server.engine.decoder
        if self.route not in _IS_CHAT:
            return self._refuse(404, f"there is no POST {self.route}")
        config, tokenizer = decoder.model.config, decoder.tokenizer
        try:
            request = requests.parse(data, _IS_CHAT[self.route], config, tokenizer, self.server.temp)
        except UserError as error:
            return self._refuse(400, str(error))
        job = Job(request.ids, Row(request.sampling, request.limit, tokenizer.stop_ids, request.alternatives))
        reply = Reply(request, job, tokenizer, self.server.model_name)
        self.server.engine.submit(job)
        try:
            if request.stream:
                self._stream(reply.chunks(self._draws(job)))
            else:
                self._send(200, reply.whole(self._draws(job)))
        except _GenerationError as error:
            return self._refuse(500, str(error))
        finally:
            job.cancel()
        if (turns := request.turns) and decoder.cache and decoder.cache.max_bytes:
            self.server.engine.read_ahead(lambda: requests.sequel(turns, reply.text, config, tokenizer))
        return None

    def _draws(self, job: Job) -> Iterator[Draw]:
        """The job's tokens, for as long as anyone waits for them."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            while not self.server.engine.closing:
                if selector.select(0) and not self.connection.recv(1024):
                    break
                with suppress(Empty):
                    draw = job.draws.get(timeout=POLL_SECONDS)
                    if isinstance(draw, Exception):
                        raise _GenerationError(f"generation failed: {draw}")
                    yield draw
        raise ConnectionAbortedError

    def _stream(self, chunks: Iterator[dict[str, Any]]) -> None:
        self._begin(200, "text/event-stream", {"Cache-Control": "no-cache"})
        try:
            for chunk in chunks:
                self._event(json.dumps(chunk))
        except _GenerationError as error:
            self._event(json.dumps(_error(500, str(error))))
        self._event("[DONE]")

    def _event(self, data: str) -> None:
        self.wfile.write(f"data: {data}\n\n".encode())

    def _refuse(self, status: int, message: str) -> None:
        self._send(status, _error(status, message))

    def _send(self, status: int, value: dict[str, Any]) -> None:
        data = json.dumps(value).encode()
        self._begin(status, "application/json", {"Content-Length": str(len(data))})
        self.wfile.write(data)

    def _begin(self, status: int, kind: str, more: dict[str, str] | None = None) -> None:
        headers, allowed = {"Content-Type": kind, **(more or {})}, self.server.allowed_origins
        origin = "*" if "*" in allowed else self.headers.get("Origin")
        if origin in allowed:
            headers |= {
                "Access-Control-Allow-Origin": str(origin),
                "Access-Control-Allow-Methods": "GET, POST",
                "Access-Control-Allow-Headers": "*, Authorization",  # which the wildcard leaves out
                "Vary": "Origin",
            }
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        logger.info("%s", printable(format % args))


def _error(status: int, message: str) -> dict[str, Any]:
    """Clients print the message, and it may quote the request."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": printable(message[:1000]), "type": kind, "param": None, "code": None}}
