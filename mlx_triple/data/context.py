"""`--context`: files that the phrase lookup reads, and the network never has to."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import UserError
from . import ranges
from .config import DataConfig
from .encoder import encode_documents
from .holdout.passages import find, make_record
from .holdout.quotes import find_quotes
from .readers import Reader
from .run_files import sources_of
from .sources import Source, empty_error
from .stream import Documents, TokenStream, unpack
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from ..models.config import ModelConfig
    from ..ops import PhraseIndex

logger = logging.getLogger(__name__)

MAX_TOKENS = 16_000_000
GAP = -1
# Files are refused unread if, at the rate of their first tokens, they would pass the limit this many times.
_SAMPLE_TOKENS, _MARGIN = 250_000, 2

Paths = Sequence[str | Path] | str | Path


class Context(NamedTuple):
    tokens: np.ndarray  # (N,) int32, with GAP in place of what the lookup must not read
    files: list[str]
    starts: np.ndarray  # (files,): where each begins in `tokens`
    breaks: np.ndarray  # (N,) each: see `places_of`
    offsets: np.ndarray

    def locate(self, position: int) -> tuple[str, int, int]:
        """A token's file, line, and byte offset in the text as read: UTF-8, with no BOM, and LF for CRLF."""
        file = int(self.starts.searchsorted(position, side="right")) - 1
        breaks, offset = (
            int(each[position] - each[self.starts[file]]) for each in (self.breaks, self.offsets)
        )
        return self.files[file], breaks + 1, offset


def places_of(ids: np.ndarray, tokenizer: Tokenizer) -> list[np.ndarray]:
    """The line breaks, and the bytes of text, before each token."""
    breaks = np.zeros(tokenizer.vocab_size, np.int32)
    for token in np.flatnonzero(np.bincount(ids)).tolist():
        breaks[token] = tokenizer.token_bytes(token).count(b"\n")
    counts = breaks[ids], tokenizer.byte_lengths.astype(np.int32)[ids]
    return [each.cumsum(dtype=np.int32) - each for each in counts]


def check_lookup(config: "ModelConfig") -> None:
    if not config.phrase_lookup:
        raise UserError(
            "--context is read by the phrase lookup, which this run's model does not have: "
            "train one with --phrase-lookup, the default for `triple`"
        )


def load_context(
    paths: Paths,
    tokenizer: Tokenizer,
    *,
    encoding: str = "utf-8",
    text_field: str | None = None,
    without: TokenStream | None = None,
) -> "PhraseIndex":
    """Files, folders or globs, as `--data` takes them, for a model's phrase lookup to search.

    Passages that also stand in `without`, a text to be scored, are left out.
    """
    from ..ops import PhraseIndex

    return PhraseIndex(
        context_tokens(paths, tokenizer, encoding=encoding, text_field=text_field, without=without)
    )


def context_tokens(
    paths: Paths,
    tokenizer: Tokenizer,
    *,
    encoding: str = "utf-8",
    text_field: str | None = None,
    without: TokenStream | None = None,
) -> np.ndarray:
    """The tokens that `load_context` indexes."""
    # Read as one group, many small files keep all the cores busy.
    documents, _ = _read([_sources(paths, encoding, text_field)], tokenizer)
    return documents.codes if without is None else _hide(documents, without)


def read_context(
    paths: Paths, tokenizer: Tokenizer, *, encoding: str = "utf-8", text_field: str | None = None
) -> Context:
    """The same tokens, with the way back from a position to its file."""
    sources = _sources(paths, encoding, text_field)
    documents, starts = _read([[source] for source in sources], tokenizer)
    names = [source.name for source in sources]
    return Context(documents.codes, names, starts, *places_of(documents.codes, tokenizer))


def _sources(paths: Paths, encoding: str, text_field: str | None) -> list[Source]:
    config = DataConfig(paths, encoding=encoding, text_field=text_field)  # type: ignore[arg-type]
    if not config.data:
        raise UserError("--context needs a file or a folder")
    return sources_of(config.data, config)["train"]


def _read(groups: list[list[Source]], tokenizer: Tokenizer) -> tuple[Documents, np.ndarray]:
    """The documents of some groups of files, and where each group begins."""
    readers = [Reader(group) for group in groups]
    size = sum(reader.total_bytes for reader in readers)
    parts, bounds, starts, tokens, done = [], [], [], 0, 0
    for reader in readers:
        starts.append(tokens)
        for part in encode_documents(reader, tokenizer, False):
            parts.append(unpack(part.codes)[0])
            bounds.append(part.starts + tokens)
            tokens += len(part.codes)
            expected = tokens * size // max(done + reader.bytes_read, 1)
            if tokens > MAX_TOKENS or (tokens > _SAMPLE_TOKENS and expected > _MARGIN * MAX_TOKENS):
                raise UserError(
                    f"--context takes at most {MAX_TOKENS:,} tokens, and these {size / 1e6:,.0f} MB of files "
                    "hold more: name fewer or smaller ones"
                )
        done += reader.total_bytes
    if not tokens:
        raise empty_error([source for group in groups for source in group])
    return _texts(np.concatenate(parts), np.concatenate([*bounds, [tokens]]), tokenizer), np.array(starts)


def _texts(codes: np.ndarray, bounds: np.ndarray, tokenizer: Tokenizer) -> Documents:
    """Chats count as texts here: the lookup must not read a scored reply from another conversation either."""
    return Documents(codes, bounds, np.zeros(len(bounds) - 1, bool), tokenizer)


def _hide(context: Documents, scored: TokenStream) -> np.ndarray:
    bounds = np.array([0, len(scored.codes)]) if scored.bounds is None else scored.bounds
    record = make_record(_texts(scored.codes, bounds, context.tokenizer), ranges.union(scored.spans))
    hidden = ranges.union(find(context, context.everything, record), find_quotes(context, scored))
    if len(hidden):
        logger.info(f"{ranges.total(hidden):,} tokens of --context repeat the scored text, and are not read.")
    context.codes[ranges.positions(hidden)] = GAP
    return context.codes
