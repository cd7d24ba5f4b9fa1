"""What a run tells its caller."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .settings import Settings


class Start(NamedTuple):
    out: Path
    settings: Settings
    step: int
    parameters: int
    backend: str
    train_tokens: int
    val_tokens: int
    processes: int
    prompt: str  # what samples continue


@dataclass(frozen=True)
class Summary:
    """How a run ended. Losses are nats a token, and None where there has been no such measurement."""

    out: str
    arch: str
    step: int
    iters: int
    resumed_from: int
    parameters: int
    backend: str
    train_loss: float | None  # the mean since the row of metrics.jsonl before the last
    val_loss: float | None  # on all the validation data
    val_bits_per_byte: float | None
    best_step: int | None
    tokens: int
    seconds: float  # of training steps, without validation and saving
    tokens_per_second: float | None  # without the steps that compile
    rank: int  # 0, except in the other processes of an mlx.launch


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which has been saved. Like Ctrl-C, it passes `except Exception`."""

    def __init__(self, number: int, summary: Summary) -> None:
        super().__init__(f"{signal.Signals(number).name}: saved step {summary.step} in {summary.out}")
        self.signal, self.summary = number, summary


class Observer:
    """Override any of these to follow a run. Of several processes, only the first calls its observer."""

    def tokenizing(self, done: int, total: int) -> None:
        """Bytes of data read, when it is not in the token cache."""

    def started(self, start: Start) -> None: ...

    def stepped(self, step: int, loss: float, tokens_per_second: float) -> None: ...

    def validating(self, tokens: int) -> None:
        """Tokens of the final validation scored so far."""

    def reported(self, row: dict[str, Any]) -> None:
        """A row was added to metrics.jsonl."""

    def sampled(self, step: int, text: str) -> None:
        """The prompt and the model's continuation of it."""
