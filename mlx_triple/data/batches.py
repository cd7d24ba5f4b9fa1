"""What the training loop consumes, and windows of a token stream in that form."""

import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import UserError
from . import ranges
from .stream import TokenStream, unpack

# Chats are padded to one of a few widths, since each is compiled apart.
MOST_WIDTHS, WIDTH_STEP = 4, 32
# A batch of chats holds this many tokens for each row of the batch size, or one longer row.
PASS_TOKENS_PER_ROW = 128


class Batch(NamedTuple):
    """One forward pass. A weight of zero leaves a target unscored."""

    inputs: np.ndarray  # (B, T) int32
    targets: np.ndarray  # (B, T) int32, or (B, N) with `positions`
    weights: np.ndarray  # float32, shaped as `targets`
    positions: np.ndarray | None = None  # (B, N) int32: the only time steps that reach the output head
    key_share: np.ndarray | None = None  # (layers or 1, B, T) float32: see `trie.routing`
    starts: np.ndarray | None = None  # (B,): where each row begins in its packed stream
    history: np.ndarray | None = (
        None  # (B, H) int32: the text before each row, as `ops.phrase_match` takes it
    )


class Step(NamedTuple):
    """One update. Its loss is the weighted sum of the batches' losses over `total_weight`."""

    batches: Iterable[Batch]
    total_weight: float


class BatchSource(Protocol):
    def step(self, index: int) -> Step:
        """The data of update `index`, from 0. It depends on nothing else, which makes resuming exact."""
        ...


class WindowSource:
    """Training windows in shuffled epochs, each of which scores every target once.

    A packed stream is padded to a whole number of windows and closed into a ring, and each epoch cuts the
    ring at other places. A step holds `accumulation` batches; its rows depend only on their total number.
    A step of chats holds as many rows, in as many batches as their lengths call for.

    `empty_weight` is the total weight of a step with nothing to score. The loop skips a step of weight 0.
    """

    def __init__(
        self,
        stream: TokenStream,
        batch_size: int,
        seq_len: int,
        seed: int = 0,
        accumulation: int = 1,
        empty_weight: float = 0.0,
    ) -> None:
        _check(stream, batch_size, seq_len)
        self.stream, self.batch_size, self.seq_len = stream, batch_size, seq_len
        self.seed, self.accumulation, self.empty_weight = seed, accumulation, empty_weight
        self.windows = -(-len(stream) // seq_len) if stream.pack else len(stream.spans)
        self.steps_per_epoch = self.windows / (batch_size * accumulation)
        self._epoch = _Epoch(seed, 0, self.windows)
        self._chats = _ChatBatches(stream, batch_size, seq_len) if stream.chats else None

    def step(self, index: int) -> Step:
        count = self.batch_size * self.accumulation
        places = [self._place(number) for number in range(index * count, (index + 1) * count)]
        if self._chats:
            batches = list(self._chats.of(np.array([window for window, _ in places])))
        else:
            codes = _blank(self.stream, count, self.seq_len)
            starts = np.array([self._fill(row, *place) for row, place in zip(codes, places, strict=True)])
            parts = (slice(first, first + self.batch_size) for first in range(0, count, self.batch_size))
            batches = [_batch(codes[part], starts[part] if self.stream.pack else None) for part in parts]
        weight = sum(np.count_nonzero(batch.weights) for batch in batches)
        return Step(batches, float(weight) or self.empty_weight)

    def _place(self, number: int) -> tuple[int, int]:
        """The window of the run's row `number`, and the phase of its epoch."""
        epoch, place = divmod(number, self.windows)
        if epoch != self._epoch.number:
            self._epoch = _Epoch(self.seed, epoch, self.windows)
        return self._epoch.window(place), int(self._epoch.phase * self.seq_len)

    def _fill(self, row: np.ndarray, window: int, phase: int) -> int:
        """Returns where the row begins in a packed stream: at its end, for one that begins in padding."""
        if not self.stream.pack or self.windows == 1:
            _copy_window(self.stream, window, row)
            return 0
        start = window * self.seq_len + phase
        self.stream.copy(start, row)
        self.stream.copy(0, row[self.windows * self.seq_len - start :])
        return min(start, len(self.stream))


class _ChatBatches:
    """Puts rows of like length together, in at most `MOST_WIDTHS` shapes."""

    def __init__(self, stream: TokenStream, batch_size: int, seq_len: int) -> None:
        self.stream, self.batch_size = stream, batch_size
        self.needed = padded_width(ranges.lengths(stream.spans)).clip(max=seq_len)
        choices, counts = np.unique(self.needed, return_counts=True)

        def padded_tokens(widths: list[int]) -> int:
            return int(counts @ np.take(widths, np.searchsorted(widths, choices)))

        self.widths = [int(choices[-1])]
        for _ in range(MOST_WIDTHS - 1):
            self.widths = min((sorted({*self.widths, int(width)}) for width in choices), key=padded_tokens)

    def of(self, rows: np.ndarray) -> Iterator[Batch]:
        rows = rows[np.argsort(-self.needed[rows], kind="stable")]
        while len(rows):
            width = self.widths[np.searchsorted(self.widths, self.needed[rows[0]])]
            count = min(max(PASS_TOKENS_PER_ROW * self.batch_size // width, 1), self.batch_size)
            codes = _blank(self.stream, count, width)
            for number, row in zip(rows, codes, strict=False):
                _copy_window(self.stream, number, row)
            yield _batch(codes)
            rows = rows[count:]


def padded_width(tokens: np.ndarray) -> np.ndarray:
    """The narrowest batch that holds a row of so many tokens, the last of which is only a target."""
    return -(-(tokens - 1) // WIDTH_STEP) * WIDTH_STEP


class _Epoch:
    """A random order of `size` windows that needs no table: a Feistel network, walked until in range."""

    def __init__(self, seed: int, number: int, size: int) -> None:
        # Unlike NumPy's generators, `random()` promises the same numbers in every version.
        draw = random.Random(f"{seed}/{number}").random
        self.number, self.size, self.phase = number, size, draw()
        self._keys = [int(draw() * 2**53) for _ in range(4)]
        self._half = (size.bit_length() + 1) // 2

    def window(self, place: int) -> int:
        mask = (1 << self._half) - 1
        while True:
            left, right = place >> self._half, place & mask
            for key in self._keys:
                mixed = (right + key) * 0x9E3779B97F4A7C15
                left, right = right, left ^ (mixed * mixed >> 64 & mask)
            place = left << self._half | right
            if place < self.size:
                return place


def eval_batches(
    stream: TokenStream, batch_size: int, seq_len: int, limit: int | None = None
) -> Iterator[Batch]:
    """Non-overlapping windows in order, which score every target once. Chats come longest first.

    With `limit`, at most that many times `batch_size` windows, spread evenly over the stream.
    """
    _check(stream, batch_size, seq_len)
    windows = -(-(len(stream) - 1) // seq_len) if stream.pack else len(stream.spans)
    count = windows if limit is None else min(windows, limit * batch_size)
    if stream.chats:
        yield from _ChatBatches(stream, batch_size, seq_len).of(np.arange(count) * windows // count)
        return
    for first in range(0, count, batch_size):
        codes = _blank(stream, batch_size, seq_len)
        for number, row in zip(range(first, count), codes, strict=False):
            _copy_window(stream, number * windows // count, row)
        yield _batch(codes)


def _check(stream: TokenStream, batch_size: int, seq_len: int) -> None:
    if batch_size < 1 or seq_len < 1:
        raise UserError(
            f"the batch size and sequence length must be positive, not {batch_size} and {seq_len}"
        )
    if len(stream) < 2:
        raise UserError("the data has fewer than two tokens, so there is nothing to predict")


def _blank(stream: TokenStream, rows: int, seq_len: int) -> np.ndarray:
    return np.full((rows, seq_len + 1), ~stream.pad_id, np.int32)


def _copy_window(stream: TokenStream, window: int, row: np.ndarray) -> None:
    if stream.pack:
        stream.copy(window * (len(row) - 1), row)
    else:
        start, stop = stream.offsets[window : window + 2].tolist()
        stream.copy(start, row[: stop - start])


def _batch(codes: np.ndarray, starts: np.ndarray | None = None) -> Batch:
    ids, scored = unpack(codes)
    return Batch(ids[:, :-1].copy(), ids[:, 1:].copy(), scored[:, 1:].astype(np.float32), starts=starts)
