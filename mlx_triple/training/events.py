"""What a run counts, and tells its caller."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .loop import StepResult
from .settings import Settings


class Start(NamedTuple):
    out: Path
    settings: Settings
    step: int
    parameters: int
    train_tokens: int
    val_tokens: int
    chats: bool
    processes: int
    prompt: str  # what samples continue


@dataclass
class Totals:
    """A checkpoint keeps these, so that a resumed run logs what an unbroken one would."""

    tokens: int = 0
    seconds: float = 0.0
    # Each process's first step compiles, and is left out of these two.
    warm_tokens: int = 0
    warm_seconds: float = 0.0
    # Since the last row of the log.
    nats: float = 0.0
    weight: float = 0.0
    grad_norm: float = 0.0  # of the last step

    def add(self, result: StepResult, warm: bool) -> None:
        self.tokens += result.tokens
        self.seconds += result.seconds
        self.warm_tokens += warm * result.tokens
        self.warm_seconds += warm * result.seconds
        self.nats += result.loss * result.weight
        self.weight += result.weight if result.loss else 0.0  # format 1 gives weight to an empty step
        self.grad_norm = result.grad_norm

    def start_row(self) -> None:
        self.nats = self.weight = 0.0

    @property
    def loss(self) -> float | None:
        return self.nats / self.weight if self.weight else None

    @property
    def tokens_per_second(self) -> float:
        if self.warm_tokens:
            return self.warm_tokens / self.warm_seconds
        return self.tokens / self.seconds if self.tokens else 0.0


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
    val_loss: float | None  # of the run's model, on all the validation data, in windows from empty state
    val_bits_per_byte: float | None
    val_loss_with_context: float | None  # on the next field's count of its first tokens, read in order
    val_tokens_with_context: int | None
    val_bits_per_byte_with_context: float | None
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

    def rescheduled(self, iters: int) -> None:
        """--minutes changed the length of the run."""

    def validating(self, tokens: int) -> None:
        """Tokens of the final validation scored so far."""

    def reported(self, row: dict[str, Any]) -> None:
        """A row was added to metrics.jsonl."""

    def sampled(self, step: int, text: str) -> None:
        """The prompt and the model's continuation of it."""
