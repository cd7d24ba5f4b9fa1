"""Shows a run as it trains: a bar on a terminal, and a line now and then in a log."""

import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from mlx_triple import ops
from mlx_triple.training.events import Observer, Start

from .common import console

SECONDS_BETWEEN_LINES = 15
LOSSES_AVERAGED = 10


def show_sample(title: str, text: str) -> None:
    console.print(f"\n{title}\n{text}\n")


class TrainingDisplay(Observer):
    """Use it as a context manager, which takes the bar down however the run ends."""

    start: Start

    def __init__(self) -> None:
        status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        self._bar = Progress(
            BarColumn(bar_width=None), status, console=console, transient=True, refresh_per_second=4
        )
        self._task = self._bar.add_task("")
        self._line_at = time.monotonic()
        self._losses: deque[float] = deque(maxlen=LOSSES_AVERAGED)
        self._first: tuple[int, float] | None = None

    def __enter__(self) -> "TrainingDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            with suppress(OSError):  # the terminal may have closed
                self._bar.stop()

    def _show(self, done: int, total: int, status: str) -> None:
        if console.is_interactive:
            self._bar.update(self._task, completed=done, total=total, description=status)
            self._bar.start()
        elif time.monotonic() - self._line_at >= SECONDS_BETWEEN_LINES:
            self._line_at = time.monotonic()
            console.print(status)

    def tokenizing(self, done: int, total: int) -> None:
        self._show(done, total, f"tokenizing  {done / 1e6:,.0f}/{total / 1e6:,.0f} MB")

    def started(self, start: Start) -> None:
        self.start, self._iters = start, start.settings.recipe.iters
        recipe, options = start.settings.recipe, start.settings.options
        rows = recipe.batch_size * options.grad_accumulation_steps
        batch = f" of {rows} {'chats of up to' if start.chats else '×'} {recipe.seq_len} tokens"
        batch = "" if start.settings.trie.objective == "trie" else batch
        processes = f", {start.processes} processes" if start.processes > 1 else ""
        resumed = f", resuming at step {start.step:,}" if start.step else ""
        text = "" if start.settings.data.data else " of Python's reference (--data gives your own)"
        console.print(
            f"Model  {start.settings.model.arch}, {start.parameters:,} parameters\n"
            f"Data   {start.train_tokens:,} training and {start.val_tokens:,} validation tokens{text}\n"
            f"Steps  {recipe.iters:,}{batch}, {recipe.optimizer} at {recipe.learning_rate:g}{processes}\n"
            f"Run    {start.out}{resumed}"
        )
        self._show(start.step, recipe.iters, "compiling the first step")

    def stepped(self, step: int, loss: float, tokens_per_second: float) -> None:
        iters, now = self._iters, time.monotonic()
        if loss:  # a step with nothing to score has none
            self._losses.append(loss)
        status = f"step {step:,}/{iters:,}" + (f"  loss {fmean(self._losses):.3f}" if self._losses else "")
        if self._first is None:
            self._first = step, now
        else:
            # Wall time since the first step counts validation and saving, and leaves compilation out.
            left = (iters - step) * (now - self._first[1]) / (step - self._first[0])
            status += (
                f"  {tokens_per_second:,.0f} tokens/s  {timedelta(seconds=round(left))} left  {ops.backend()}"
            )
        self._show(step, iters, status)

    def rescheduled(self, iters: int) -> None:
        self._iters = iters
        console.print(f"The run now ends at step {iters:,}.")

    def validating(self, tokens: int) -> None:
        self._show(
            tokens,
            self.start.val_tokens,
            f"final validation  {tokens:,} tokens" if tokens else "final validation",
        )

    def reported(self, row: dict[str, Any]) -> None:
        if "val_loss" in row and "full_val_loss" not in row:
            train = f"train loss {row['train_loss']:.3f}  " if "train_loss" in row else ""
            bits = f" ({row['val_bits_per_byte']:.3f} bits/byte)" if "val_bits_per_byte" in row else ""
            console.print(f"step {row['step']:,}  {train}validation loss {row['val_loss']:.3f}{bits}")

    def sampled(self, step: int, text: str) -> None:
        show_sample(f"Sample at step {step:,}:", text)
