"""The one thread that runs the model. It takes turns between reading prompts and decoding replies."""

from __future__ import annotations

import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import mlx.core as mx

from ..generation.batch import Batch, Draw, Row
from ..generation.decoder import Decoder
from ..generation.prompts import Reading

logger = logging.getLogger(__name__)


@dataclass
class Job:
    ids: list[int]
    row: Row
    cached: int = 0
    draws: SimpleQueue[Draw | Exception] = field(default_factory=SimpleQueue)

    def cancel(self) -> None:
        self.row.finish_reason = "stop"


class Engine(threading.Thread):
    """Works on `capacity` jobs at most.

    Those without a seed share a batch. One with a seed is a batch of its own, because both the random
    numbers and the rounding of a batch depend on who else is in it.
    """

    def __init__(self, decoder: Decoder, capacity: int) -> None:
        super().__init__(daemon=True)
        self.decoder, self._capacity = decoder, capacity
        self.closing = False
        self._waiting: SimpleQueue[Job | Iterator[bool] | None] = SimpleQueue()
        self._ahead: Iterator[bool] | None = None
        self._jobs: dict[Row, Job] = {}
        self._readings: deque[tuple[Job, Reading]] = deque()
        self._batches: list[Batch] = []

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def read_ahead(self, encode: Callable[[], list[int]]) -> None:
        """Read a prompt that may come into the cache, unless or until there is a job to do."""

        def pieces() -> Iterator[bool]:
            with suppress(Exception):  # a request for that prompt will meet the error, and report it
                reading = self.decoder.read(encode())
                while not reading.done:
                    yield True
                    reading.advance()

        self._waiting.put(pieces())

    def close(self) -> None:
        self.closing = True
        self._waiting.put(None)
        if self.is_alive():
            self.join()

    def run(self) -> None:
        while not self.closing:
            self._admit()
            if self._readings:
                self._read(*self._readings.popleft())
            for batch in self._batches:
                with self._failing(batch.rows):
                    for draw in batch.step():
                        self._jobs[draw.row].draws.put(draw)
            self._forget()
            if self._ahead and not self._jobs and not next(self._ahead, False):
                self._ahead = None
        self._batches.clear()
        self._ahead = None
        # Left to the thread's exit, MLX's clean-up races with the interpreter's and aborts the process.
        mx.synchronize()
        mx.clear_streams()

    def _admit(self) -> None:
        with suppress(Empty):
            while len(self._jobs) < self._capacity:
                job = self._waiting.get(block=not (self._jobs or self._ahead))
                if not isinstance(job, Job):
                    self._ahead = job
                    return
                self._jobs[job.row], self._ahead = job, None
                with self._failing([job.row]):
                    self._readings.append((job, self.decoder.read(job.ids)))

    def _read(self, job: Job, reading: Reading) -> None:
        """One piece of a prompt, so that a long one holds nobody up and can be cancelled."""
        if job.row.finish_reason:
            return
        with self._failing([job.row]):
            if not reading.done:
                reading.advance()
            if not reading.done:
                self._readings.append((job, reading))
                return
            job.cached, seed = reading.cached, job.row.sampling.seed
            batch = self.decoder.start(
                job.ids, reading, [job.row], secrets.randbits(64) if seed is None else seed
            )
            shared = [each for each in self._batches if seed is each.rows[0].sampling.seed is None]
            if shared:
                shared[0].extend(batch)
            else:
                self._batches.append(batch)

    def _forget(self) -> None:
        self._jobs = {row: job for row, job in self._jobs.items() if not row.finish_reason}
        self._readings = deque(pair for pair in self._readings if pair[0].row in self._jobs)
        self._batches = [batch for batch in self._batches if any(row in self._jobs for row in batch.rows)]

    @contextmanager
    def _failing(self, rows: list[Row]) -> Iterator[None]:
        """An error, such as a lack of memory, ends the requests that met it and leaves the server running."""
        try:
            yield
        except Exception as error:
            logger.error("Generation failed: %r", error)
            for job in filter(None, map(self._jobs.get, rows)):
                job.draws.put(error)
                job.cancel()
