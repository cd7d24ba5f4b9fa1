"""A run's running sums."""

from dataclasses import dataclass

from .loop import StepResult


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
        self.weight += result.weight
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
