"""mlx-lm's OpenAI-compatible server on one run."""

from __future__ import annotations

import functools
import logging
import socket
import sys
from argparse import Namespace
from collections.abc import Sequence
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import Any

from mlx_lm.server import get_system_fingerprint
from mlx_lm.utils import maybe_set_recommended_wired_limit

from .. import runs
from ..errors import UserError
from ..generation import DEFAULT_MAX_TOKENS, PREFILL_STEP_SIZE
from ..generation.sampling import Sampling
from .engine import Engine
from .requests import Handler, is_loopback

logger = logging.getLogger(__name__)


class Server(ThreadingHTTPServer):
    """Listens from the moment it is made: `with Server(run) as server: server.serve_forever()`.

    Port 0 takes a free port. `temp` is for requests that give no temperature. Web pages are refused unless
    their origin is in `allowed_origins`. No code is executed from any folder.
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
    ) -> None:
        self.engine: Engine | None = None
        defaults = Sampling(temp=temp)
        if decode_concurrency < 1:
            raise UserError(f"decode-concurrency must be 1 or more; got {decode_concurrency}")
        model, tokenizer = runs.load(run)
        try:
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, Handler)  # type: ignore[arg-type]
        except (OSError, OverflowError, UnicodeError) as error:
            raise UserError(f"cannot listen on {host} port {port}: {error}") from None
        bound = str(self.server_address[0])
        if not is_loopback(bound):
            logger.warning("Anyone who can reach %s can use this server: it has no authentication.", bound)
        self.url = f"http://{f'[{bound}]' if ':' in bound else bound}:{self.server_port}/v1"
        self.model_name = Path(run).resolve().name
        # What `mlx_lm.server` reads from its command line.
        settings = Namespace(
            model=self.model_name,
            host=bound,
            allowed_origins=list(allowed_origins),
            temp=defaults.temp,
            top_p=defaults.top_p,
            top_k=defaults.top_k,
            min_p=defaults.min_p,
            max_tokens=DEFAULT_MAX_TOKENS,
            decode_concurrency=decode_concurrency,
            prompt_concurrency=min(8, decode_concurrency),
            prefill_step_size=PREFILL_STEP_SIZE,
            prompt_cache_size=10,
            prompt_cache_bytes=None,
            trust_remote_code=False,
            adapter_path=None,
            draft_model=None,
            num_draft_tokens=0,
            chat_template="",
            pipeline=False,
            kv_bits=None,
            kv_group_size=64,
            quantized_kv_start=0,
        )
        maybe_set_recommended_wired_limit()
        self.engine = Engine(settings, model, tokenizer)
        self.RequestHandlerClass = functools.partial(
            Handler, self.engine, system_fingerprint=get_system_fingerprint()
        )

    def server_close(self) -> None:
        super().server_close()
        if self.engine:
            self.engine.stop_and_join()

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A client that hangs up has cancelled its request, which is no error.
        if not isinstance(sys.exception(), ConnectionError):
            logger.error("A request failed: %r", sys.exception())
