"""A corpus's longest repeated passages, and where they stand in its files."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..data.chat import Chat
from ..data.readers import Reader
from ..data.sources import Source
from .suffixes import blocks

PASSAGES = 5
SHORTEST = 8  # tokens
CANDIDATES = 256
MOST_PLACES = 4


@dataclass(frozen=True)
class Place:
    file: str
    document: int  # in the file, from 1: a row, or a text between separators
    line: int  # in the document, from 1


@dataclass
class Repeat:
    tokens: int
    text: str
    places: list[Place] = field(default_factory=list)  # the first few


def longest_repeats(text: np.ndarray, starts: np.ndarray, shared: np.ndarray) -> list[slice]:
    """Spans of `text` that stand twice and overlap no longer one, from its suffix and LCP arrays."""
    ends, best = np.flatnonzero(text == 0), np.zeros((0, 3), np.int64)
    for block in blocks(1, len(starts)):
        rows = (
            np.flatnonzero(shared[block] >= (best[-1, 0] if len(best) == CANDIDATES else SHORTEST))
            + block.start
        )
        one, other = starts[rows - 1], starts[rows]
        # A repeat that can grow to the left is the tail of another, and none runs past its document.
        whole = (text[one - 1] != text[other - 1]) | (text[one - 1] == 0)
        rows, one, other = rows[whole], one[whole], other[whole]
        best = np.concatenate(
            [best, np.stack([np.minimum(shared[rows], ends[ends.searchsorted(one)] - one), one, other], 1)]
        )
        best = best[np.argsort(-best[:, 0], kind="stable")[:CANDIDATES]]
    found: list[slice] = []
    taken: list[tuple[int, int]] = []
    for length, *places in best[best[:, 0] >= SHORTEST].tolist():
        if not any(at < stop and start < at + length for at in places for start, stop in taken):
            found.append(slice(places[0], places[0] + length))
            taken += [(at, at + length) for at in places]
    return found[:PASSAGES]


def locate(repeats: Sequence[Repeat], sources: Sequence[Source]) -> None:
    """Fill in their places. A chat has none, since its text is the template's work."""
    # A repeat of bytes may begin or end within a character.
    quotes = [repeat.text.strip("\ufffd") for repeat in repeats]
    for source in sources if repeats else ():
        for number, document in enumerate(Reader([source]), 1):
            text = "" if isinstance(document, Chat) else "".join(document)
            for repeat, quote in zip(repeats, quotes, strict=True):
                at = -1
                while len(repeat.places) < MOST_PLACES and quote and (at := text.find(quote, at + 1)) >= 0:
                    line = 1 + text.count("\n", 0, at + len(quote) - len(quote.lstrip("\n")))
                    repeat.places.append(Place(source.name, number, line))
