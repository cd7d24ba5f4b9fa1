"""Choosing the text to hold out, so that none of it is also trained on. docs/evaluation.md has the rules."""

import hashlib
from typing import NamedTuple

import numpy as np

from .. import ranges
from ..cache import advise
from ..stream import SHORTEST_DIVISIBLE, Documents, unpack
from .passages import PASSAGE, count_copies, find, find_held_out, make_record

# The loss with context is scored on the held-out stretches, so they are long where the corpus allows.
STRETCH_TOKENS = 16_384
MOST_STRETCHES = 32
# A small corpus still gives several, to stand for all its parts.
SMALL_STRETCH_TOKENS, SMALL_STRETCHES = 256, 4
# Of a corpus that is mostly copies, at most this much is held out: it takes a record entry for each byte.
MOST_COPIED_TOKENS = 1 << 19
# In a corpus up to this size a few dozen tokens can move the loss, so it gets searches that cost more.
THOROUGH_TOKENS = 1 << 21


class Division(NamedTuple):
    train: np.ndarray  # ranges of tokens
    val: np.ndarray
    record: np.ndarray  # of `train`


def divide(
    documents: Documents, usable: np.ndarray, fraction: float, rows: bool, inherited: np.ndarray
) -> Division:
    """Hold out `fraction` of the `usable` tokens, or what of that is possible, which may be nothing.

    With `rows` texts are held out whole, as chats always are. `inherited` is the record of what the starting
    weights were trained on.
    """
    wanted = _spread(documents, usable, fraction, rows)
    amount = ranges.total(wanted)
    wanted = ranges.subtract(wanted, find(documents, wanted, inherited))
    if 2 * ranges.total(wanted) < amount:
        wanted = _spread_over_unread(documents, usable, fraction, rows, inherited)

    division = _without_repeats(documents, ranges.subtract(usable, wanted), wanted, inherited)
    if 2 * ranges.total(division.val) < ranges.total(wanted):
        other = _with_copies_cut(documents, usable, wanted, division.record, inherited, fraction, rows)
        if other and ranges.total(other.val) > ranges.total(division.val):
            division = other
    if not len(division.train) or ranges.total(division.val) < min(SHORTEST_DIVISIBLE, max(amount / 2, 2)):
        return Division(usable, ranges.NOTHING, make_record(documents, usable))
    return division


def without_matches(documents: Documents, part: np.ndarray, record: np.ndarray) -> np.ndarray:
    """`part` less the record's passages and rows, and less the single tokens left between them."""
    rest = ranges.subtract(part, find(documents, part, record))
    return rest[ranges.lengths(rest) > 1]


def _spread_over_unread(
    documents: Documents, usable: np.ndarray, fraction: float, rows: bool, inherited: np.ndarray
) -> np.ndarray:
    """What earlier runs held out stands for the old text, so new text gives up only its own share."""
    unread = ranges.subtract(usable, find(documents, usable, inherited))
    held = find_held_out(documents, unread, inherited)
    new = ranges.subtract(unread, held)
    old_share = fraction * (ranges.total(usable) - ranges.total(new)) / max(ranges.total(held), 1)
    new_share = max(fraction, min(2 * SHORTEST_DIVISIBLE / max(ranges.total(new), 1), 0.25))
    return ranges.union(_spread(documents, held, old_share, rows), _spread(documents, new, new_share, rows))


def _without_repeats(
    documents: Documents, train: np.ndarray, val: np.ndarray, inherited: np.ndarray
) -> Division:
    record = make_record(documents, train)
    val = without_matches(documents, val, record)
    if len(documents.codes) < THOROUGH_TOKENS:
        # Two quotations may overlap by less than a passage, and be known as copies only through their source.
        rest = ranges.subtract(documents.everything, ranges.union(train, val))
        known = ranges.union(find(documents, rest, record), find(documents, rest, inherited))
        val = without_matches(documents, val, make_record(documents, known))
    return Division(train, _distinct(documents, val), record)


def _distinct(documents: Documents, val: np.ndarray) -> np.ndarray:
    """`val` with each row and stretch once: a second copy would be scored with the first as its context."""
    pieces = ranges.cut(val, documents.bounds)
    firsts: dict[bytes, int] = {}
    for number, (start, stop) in enumerate(pieces.tolist()):
        digest = hashlib.blake2b(unpack(documents.codes[start:stop])[0].data, digest_size=8).digest()
        firsts.setdefault(digest, number)
        if number % 64 == 0 or stop - start > STRETCH_TOKENS:
            advise(documents.codes)
    pieces = pieces[list(firsts.values())]
    if ranges.total(pieces) > MOST_COPIED_TOKENS or len(pieces) < 2:
        return ranges.union(pieces)
    # Copies that overlap in part matter only where little is held out.
    kept, *groups = np.array_split(pieces, min(len(pieces), 8))
    for group in groups:
        kept = ranges.union(kept, without_matches(documents, group, make_record(documents, kept)))
    return kept


def _with_copies_cut(
    documents: Documents,
    usable: np.ndarray,
    wanted: np.ndarray,
    record: np.ndarray,
    inherited: np.ndarray,
    fraction: float,
    rows: bool,
) -> Division | None:
    """Hold out less than `wanted`, and train on none of its copies. None if that costs too much text."""
    size = ranges.total(usable)
    sample = _spread(documents, wanted, MOST_COPIED_TOKENS / ranges.total(wanted), rows)
    typical = 1 + np.quantile(count_copies(documents, sample, record, reach=False), 0.25)
    if size / typical < PASSAGE:
        return None
    # What is far more common than the rest, such as a licence or a template, stays in training.
    near = 1 + count_copies(documents, sample, record, reach=True)
    edges = np.flatnonzero(np.diff(near <= 3 * np.quantile(near, 0.25), prepend=False, append=False))
    rare = ranges.select(sample, edges.reshape(-1, 2))
    amounts = {max(fraction * size / typical / fewer, SHORTEST_DIVISIBLE) for fewer in (1, 3, 9)}
    for amount in sorted(amounts, reverse=True):
        val = _spread(documents, rare, amount / ranges.total(rare), rows)
        cut = val
        for _ in range(2 if size < THOROUGH_TOKENS else 1):  # its copies, then theirs
            copies = find(documents, usable, make_record(documents, cut, dense=True), size < THOROUGH_TOKENS)
            cut = ranges.union(cut, copies)
            if size - ranges.total(cut) < size * max(0.85 - 2 * fraction, 0.25):
                break
            division = _without_repeats(documents, ranges.subtract(usable, cut), val, inherited)
            if ranges.total(division.val) >= max(ranges.total(val) / 2, SHORTEST_DIVISIBLE):
                return division
    return None


def _spread(documents: Documents, allowed: np.ndarray, share: float, rows: bool) -> np.ndarray:
    """About `share` of `allowed`, from all its parts."""
    if share >= 1:
        return allowed
    if not rows and not documents.is_chat.any():
        return _stretches(allowed, share, documents.bounds)
    pieces = ranges.cut(allowed, documents.bounds)
    whole = documents.is_chat[documents.holding(pieces[:, 0])] | rows
    count = min(max(int(whole.sum() * share + 1e-6), 1), whole.sum())  # 20 * 0.05 must not fall short of 1
    if documents.is_chat.sum() == 1 and not rows:
        count = 0
    chosen = pieces[whole][_places(whole.sum(), count, 1)]
    return ranges.union(chosen, _stretches(ranges.union(pieces[~whole]), share, documents.bounds))


def _stretches(allowed: np.ndarray, share: float, bounds: np.ndarray) -> np.ndarray:
    size = ranges.total(allowed)
    if size < SHORTEST_DIVISIBLE:
        return ranges.NOTHING
    held = max(round(size * share), SHORTEST_DIVISIBLE // 4)
    few = min(max(held // SMALL_STRETCH_TOKENS, 1), SMALL_STRETCHES)
    count = min(max(held // STRETCH_TOKENS, few), MOST_STRETCHES)
    starts = _places(size, count, held // count)
    stretches = ranges.select(allowed, np.stack([starts, starts + held // count], axis=1))
    # An end moves to a document's edge if one is near.
    after = bounds.searchsorted(stretches).clip(1, len(bounds) - 1)
    nearest = bounds[after - (stretches - bounds[after - 1] < bounds[after] - stretches)]
    near = 4 * np.abs(nearest - stretches) < ranges.lengths(stretches)[:, None]
    return ranges.intersect(allowed, np.where(near, nearest, stretches))


def _places(size: int, count: int, length: int) -> np.ndarray:
    """The start of a stretch in each of `count` equal parts of `size`.

    Each lies at another place in its part, so that they follow no period that the data may have.
    """
    edges = np.arange(count + 1) * size // max(count, 1)
    phase = (0.5 + np.arange(count) * (5**0.5 - 1) / 2) % 1
    return edges[:-1] + (phase * (np.diff(edges) - length + 1)).astype(np.int64)
