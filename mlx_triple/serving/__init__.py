"""An OpenAI-compatible server on one run."""

from __future__ import annotations

import logging
import socket
import sys
import time
from collections.abc import Sequence
from http.server import ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Any

from .. import runs
from ..errors import UserError
from ..generation import CACHE_BYTES
from ..generation.decoder import Context, Decoder, open_context
from ..generation.prompts import PromptCache
from ..generation.sampling import Sampling
from .engine import Engine
from .handler import Handler, is_loopback

logger = logging.getLogger(__name__)


class Server(ThreadingHTTPServer):
    """Listens from the moment it is made: `with Server(run) as server: server.serve_forever()`.

    Port 0 takes a free port. `temp` is for requests that give no temperature. Web pages are refused unless
    their origin is in `allowed_origins`. The phrase lookup of every request reads `context`, whose files are
    in `encoding`. No code is executed from any folder.
    """

    request_queue_size = 128

    def __init__(
        self,
        run: str | Path,
        host: str = "127.0.0.1",
        port: int = 8080,
        *,
        allowed_origins: Sequence[str] = (),
        temp: float = 0.0,
        decode_concurrency: int = 32,
        context: Context = None,
        encoding: str = "utf-8",
        prompt_cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self.temp = Sampling(temp=temp).temp
        if decode_concurrency < 1:
            raise UserError(f"decode-concurrency must be 1 or more; got {decode_concurrency}")
        model, tokenizer = runs.load(run)
        index = open_context(model, tokenizer, context, encoding)
        decoder = Decoder(model, tokenizer, index, PromptCache(model, prompt_cache_bytes))
        self.engine = Engine(decoder, decode_concurrency)
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, Handler)  # type: ignore[arg-type]
        except (OSError, OverflowError, UnicodeError) as error:
            raise UserError(f"cannot listen on {host} port {port}: {error}") from None
        bound = self.server_name
        if not is_loopback(bound):
            reach = "use this server" + (", and read its context back" if index is not None else "")
            logger.warning("Anyone who can reach %s can %s: it has no authentication.", bound, reach)
        self.url = f"http://{f'[{bound}]' if ':' in bound else bound}:{self.server_port}/v1"
        self.model_name, self.created = Path(run).resolve().name, int(time.time())
        self.allowed_origins = {allowed_origins} if isinstance(allowed_origins, str) else set(allowed_origins)
        self.engine.start()

    def server_bind(self) -> None:
        # HTTPServer would look up the host's full name, which can take half a minute on macOS.
        TCPServer.server_bind(self)
        self.server_name, self.server_port = str(self.server_address[0]), self.server_address[1]

    def server_close(self) -> None:
        self.engine.close()
        super().server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client that hangs up has cancelled its request, which is no error.
        if not isinstance(sys.exception(), ConnectionError):
            logger.error("A request failed: %r", sys.exception())
