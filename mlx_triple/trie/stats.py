"""How much context identifies a passage: the decision/identity analysis of a corpus."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..data.stream import TokenStream
from ..data.tokenizer import Tokenizer
from ..errors import UserError
from ..support.plots import line_plot
from .config import ASSUMED_BITS_PER_BYTE, DEFAULT_DEPTH
from .corpus_trie import CorpusTrie, check_size
from .repeats import Repeat
from .suffixes import histogram

IDENTITY_BYTES = 21  # the best depth is said to lie this far past the mean d_split
SAMPLES_PER_GRAM = 10


@dataclass(frozen=True)
class TrieStats:
    """Depths are in tokens and entropies in bits a token. A figure that does not exist is None."""

    tokens: int
    depth: int
    radix_nodes: int
    events: int
    decision_events: int
    window_tokens_per_event: float | None
    unique_share: float  # of the full-depth windows, those that occur once
    mean_d_split: float | None
    assumed_entropy: float
    predicted_d_split: float
    measured_entropy: float
    entropy_order: int  # the tokens of context behind `measured_entropy`
    predicted_d_split_measured: float | None
    suggested_depth: int
    d_split_counts: list[int]  # mass-1 leaves, indexed by d_split
    events_by_buffer: list[int]  # events no deeper than d_split + buffer, indexed by buffer
    window_tokens_by_buffer: list[int]  # the positions that training on those events computes
    repeats: list[Repeat] = field(default_factory=list)  # the longest passages that stand more than once


def analyse(
    stream: TokenStream,
    tokenizer: Tokenizer,
    depth: int = DEFAULT_DEPTH,
    *,
    max_tokens: int | None = None,
    bits_per_byte: float = ASSUMED_BITS_PER_BYTE,
) -> TrieStats:
    """The statistics of the text in `stream`, or of its first `max_tokens`. No window leaves its document."""
    if not 0 < bits_per_byte < math.inf:
        raise UserError(f"the assumed entropy must be above 0 bits a byte; got {bits_per_byte}")
    check_size(min(len(stream), max_tokens or len(stream)))
    trie = CorpusTrie(_documents(stream, tokenizer, max_tokens), depth)
    counts = histogram(trie.text, len(trie.ids))[1:]
    text_bytes = int(counts @ tokenizer.byte_lengths[trie.ids[1:]])
    passages = (trie.ids[trie.text[span]].tolist() for span in trie.passages)
    repeats = [
        Repeat(len(ids), b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace"))
        for ids in passages
    ]
    return replace(trie_stats(trie, max(text_bytes / trie.token_count, 1.0), bits_per_byte), repeats=repeats)


def trie_stats(
    trie: CorpusTrie, bytes_per_token: float = 1.0, bits_per_byte: float = ASSUMED_BITS_PER_BYTE
) -> TrieStats:
    """Count `trie`. The other arguments turn the hypothesis, which is stated for characters, into tokens."""
    depth, bits = trie.depth, math.log2(trie.token_count)
    full = trie.length == depth
    splits = histogram(trie.split[full], depth + 2)[:-1]
    leaves = int(splits.sum())
    events = int(np.maximum(trie.kept - trie.common, 0).sum())
    window_tokens = int(trie.kept.sum())

    # An identity event belongs to one window, so each tail adds as many events as it does positions.
    tails = histogram(np.maximum(trie.kept - trie.split, 0), depth)
    longer = len(trie) - np.cumsum(tails)
    skipped = np.cumsum(longer[::-1])[::-1]

    assumed = bits_per_byte * bytes_per_token
    measured, order = measure_entropy(trie)
    return TrieStats(
        tokens=trie.token_count,
        depth=depth,
        radix_nodes=_count_forks(trie) + int(np.count_nonzero(full & (trie.common < depth))),
        events=events,
        decision_events=events - int(skipped[0]),
        window_tokens_per_event=trie.token_count * depth / events if events else None,
        unique_share=leaves / max(int(np.count_nonzero(full)), 1),
        mean_d_split=int(splits @ np.arange(depth + 1)) / leaves if leaves else None,
        assumed_entropy=assumed,
        predicted_d_split=bits / assumed,
        measured_entropy=measured,
        entropy_order=order,
        predicted_d_split_measured=bits / measured if measured else None,
        suggested_depth=max(1, round(bits / assumed + IDENTITY_BYTES / bytes_per_token)),
        d_split_counts=splits.tolist(),
        events_by_buffer=(events - skipped).tolist(),
        window_tokens_by_buffer=(window_tokens - skipped).tolist(),
    )


def measure_entropy(trie: CorpusTrie) -> tuple[float, int]:
    """The entropy of a token given the k before it, in bits, and k.

    Counts understate the entropy once contexts are rare, down to zero when each is unique. So k is the
    longest context at which the distinct (k+1)-grams occur `SAMPLES_PER_GRAM` times on average.
    """
    order = 0
    while order < trie.depth:
        long_enough = trie.length > order
        grams = np.count_nonzero(long_enough & (trie.shared < order + 2))
        if not 0 < grams * SAMPLES_PER_GRAM <= np.count_nonzero(long_enough):
            break
        order += 1
    first, counts = trie.runs(order + 1)
    real = trie.length[first] >= order
    first, counts = first[real], counts[real]
    context = np.cumsum(trie.common[first] < order)
    masses = np.bincount(context, counts)[context]
    return float(counts @ np.log2(masses / counts) / counts.sum()), order


def plot_stats(stats: TrieStats, path: str | Path) -> None:
    """Draw the distribution of d_split, with the observed mean and the predicted ones."""
    shares = 100 * np.array(stats.d_split_counts[1:]) / max(sum(stats.d_split_counts), 1)
    means = {
        "mean": stats.mean_d_split,
        f"predicted, H = {stats.assumed_entropy:.2f} assumed": stats.predicted_d_split,
        f"predicted, H = {stats.measured_entropy:.2f} measured": stats.predicted_d_split_measured,
    }
    marks = {
        f"{name}: {at:.2f}": ([at, at], [0, shares.max()]) for name, at in means.items() if at is not None
    }
    line_plot(
        path,
        {"d_split": (np.arange(1, stats.depth + 1), shares), **marks},
        xlabel="tokens of context that identify a passage",
        ylabel="unique windows (%)",
        title=f"{stats.tokens:,} tokens, depth {stats.depth}",
        styles={label: {"linestyle": "--", "marker": ""} for label in marks},
    )


def _documents(stream: TokenStream, tokenizer: Tokenizer, max_tokens: int | None) -> Iterator[np.ndarray]:
    """The stretches between BOS and EOS, which the data pipeline adds and are no part of the text."""

    def read(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        ids, _ = stream.read(start, stop)
        return ids, (ids != tokenizer.bos_id) & (ids != tokenizer.eos_id)

    # Each round reads on by as many tokens as the markers took from the last.
    end, missing = (0, max_tokens) if max_tokens else (len(stream), 0)
    while missing and end < len(stream):
        end, missing = end + missing, missing - int(np.count_nonzero(read(end, end + missing)[1]))
    for start, stop in itertools.pairwise(np.minimum(stream.offsets, end)):
        ids, is_text = read(start, stop)
        edges = np.flatnonzero(np.diff(is_text, prepend=False, append=False))
        yield from (ids[first:last] for first, last in edges.reshape(-1, 2))


def _count_forks(trie: CorpusTrie) -> int:
    """The nodes above full depth that have several continuations."""
    # Neighbouring rows part at a fork of depth j (code 2j), or the first one ends at depth j (code 2j + 1).
    # Without the deeper codes, the partings at one fork stand side by side.
    codes = 2 * trie.common + (trie.shared > trie.common)
    total = 0
    for depth in range(min(trie.depth - 1, int(trie.common.max())), 0, -1):
        codes = codes[codes <= 2 * depth]
        here = codes == 2 * depth
        total += int(np.count_nonzero(here[1:] & ~here[:-1]))
    return total
