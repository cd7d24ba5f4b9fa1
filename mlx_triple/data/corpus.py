"""From the data settings to training and validation streams."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from ..errors import UserError
from . import ranges
from .cache import cache_folder, checksum
from .config import DataConfig
from .conversations import as_stream, fitting_length, is_too_short, scorable
from .holdout.choice import divide, without_matches
from .holdout.format1 import first_split
from .holdout.passages import NO_RECORD, held_out_record, make_record, merge_records
from .holdout.saved import Split, read_split_and_record, write_split
from .holdout.trained import trained_on
from .readers import Progress
from .run_files import check_unchanged, divided_otherwise, find_again, find_files, sources_of
from .store import Store, open_store
from .stream import TokenStream, check_divisible
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SPLIT_FORMAT = 2  # raise it whenever the same tokens would get another split
CACHED_FROM_TOKENS = 1 << 22  # a smaller corpus is split in well under a second


class Corpus(NamedTuple):
    train: TokenStream
    val: TokenStream  # empty if all the text that could be held out is trained on too
    fingerprints: dict[str, str]  # a digest of each file's content, by name
    tokenizer: Tokenizer  # the one to save: it applies its chat template only if the data has chats
    seq_len: int
    split: Split | None = None  # for `write_split`; format 1 has none

    def check_unchanged(self, saved: Mapping[str, str]) -> None:
        """Refuse data that differs from the `fingerprints` of an earlier start, naming the files."""
        check_unchanged(saved, self.fingerprints)


def prepare_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    seq_len: int,
    progress: Progress | None = None,
    unchanged: Mapping[str, str] | None = None,
    *,
    split: Mapping[str, Any] | None = None,
    parent: Path | None = None,
    longest_chat: int | None = None,
    asked: bool = False,
) -> Corpus:
    """Tokenize the data, or find it in the cache, and set validation data apart.

    A resumed run passes its fingerprints as `unchanged`, and its `split` from `read_split`. A new one passes
    the `parent` run whose weights it starts from. With `longest_chat`, chats get a length that holds them
    all, up to that, in place of `seq_len`. One that the user `asked` for stays, if most chats can use it.
    """
    files = find_files(config) if unchanged is None else find_again(config, unchanged)
    store = open_store(files.train, tokenizer, config.replies_only, progress)
    if config.mask_prompt and not store.chats:
        raise UserError(
            "--mask-prompt needs 'messages' or 'prompt' and 'completion' rows, and the data has none"
        )
    other = open_store(files.val, tokenizer, config.replies_only, progress) if files.val else None
    fingerprints = store.fingerprints | (other.fingerprints if other else {})
    chosen = None
    if config.version == 1:
        train, val = _first_streams(store, other, config)
    else:
        if longest_chat and store.chats:
            stores = (part for part in (store, other) if part and part.chats)
            fitting = max(fitting_length(part.documents, longest_chat) for part in stores)
            if not asked:
                seq_len = fitting
            elif config.pack and fitting > seq_len and is_too_short(store.documents, seq_len):
                logger.warning(
                    f"Most of these chats have no reply within --seq-len {seq_len}, so the run uses "
                    f"{fitting:,}. --no-pack keeps the length, and leaves those chats out."
                )
                seq_len = fitting
        if split is None:
            sources = files.train + files.val
            inherited = trained_on(parent, tokenizer, sources, progress).record if parent else NO_RECORD
            chosen = _new_split(store, other, config, seq_len, inherited)
            _describe(chosen, store, config, parent)
        else:
            chosen = Split.from_dict(split)
        held = other if chosen.val_files else store
        if chosen.data != store.identity or not held:
            raise divided_otherwise()
        train = as_stream(store, chosen.train, seq_len, config.pack)
        val = as_stream(held, chosen.val, seq_len, config.pack)
    _describe_fit(train, seq_len)
    return Corpus(train, val, fingerprints, tokenizer.with_chat(store.chats > 0), seq_len, chosen)


def load_stream(
    paths: Sequence[str | Path] | str | Path,
    tokenizer: Tokenizer,
    *,
    split: str = "train",
    encoding: str = "utf-8",
    text_field: str | None = None,
    mask_prompt: bool = False,
    pack: bool = True,
    progress: Progress | None = None,
) -> TokenStream:
    """All the tokens of `paths`. Of a name or a folder with splits, those of `split`: train or valid."""
    config = DataConfig(paths, encoding=encoding, text_field=text_field)  # type: ignore[arg-type]
    sources = sources_of(config.data, config, scoring=split == "valid")[split]
    return _whole(open_store(sources, tokenizer, mask_prompt, progress), pack)


def _whole(store: Store, pack: bool) -> TokenStream:
    return store.stream(store.documents.everything if pack else ranges.between(store.documents.bounds), pack)


def _first_streams(store: Store, other: Store | None, config: DataConfig) -> tuple[TokenStream, TokenStream]:
    if other:
        return _whole(store, config.pack), _whole(other, config.pack)
    train, val = first_split(store.documents.bounds, config.val_fraction, config.pack, store.chats > 0)
    return store.stream(train, config.pack), store.stream(val, config.pack)


def _new_split(
    store: Store, other: Store | None, config: DataConfig, seq_len: int, inherited: np.ndarray
) -> Split:
    documents = store.documents
    usable = scorable(documents, seq_len, "training data")
    given = scorable(other.documents, seq_len, "validation data") if other else ranges.NOTHING
    if not other:
        check_divisible(len(documents.codes), len(documents.is_chat), config.pack)

    def choose() -> Split:
        if other:
            record = merge_records(make_record(documents, usable), inherited)
            if len(val := without_matches(other.documents, given, record)):
                return Split(
                    store.identity, usable, val, True, 1 - ranges.total(val) / ranges.total(given), record
                )
        train, val, record = divide(documents, usable, config.val_fraction, not config.pack, inherited)
        record = merge_records(record, held_out_record(documents, val), inherited)
        return Split(store.identity, train, val, False, float(bool(other)), record)

    if len(documents.codes) < CACHED_FROM_TOKENS:
        return choose()
    key = [SPLIT_FORMAT, store.identity, other and other.identity, config.val_fraction, config.pack]
    key += [documents.tokenizer.fingerprint, documents.tokenizer.template.source]
    key += [checksum(array) for array in (usable.ravel(), given.ravel(), inherited)]
    return _cached(hashlib.sha256(repr(key).encode()).hexdigest()[:32], choose)


def _cached(key: str, choose: Callable[[], Split]) -> Split:
    folder = cache_folder(f"splits/{key}")
    with FileLock(folder / "lock"):
        with suppress(UserError):
            if split := read_split_and_record(folder):
                return split
        logger.info("Looking for repeated passages.")
        split = choose()
        write_split(folder, split)
        return split


def _describe(split: Split, store: Store, config: DataConfig, parent: Path | None) -> None:
    if split.repeated:
        outcome = "That part is not scored" if split.val_files else "Part of --data is held out instead"
        logger.warning(f"{percent(split.repeated)} of the validation data repeats training text. {outcome}.")
    size = len(store.documents.codes)
    if not len(split.val):
        before = f", or {parent} was trained on it" if parent else ""
        logger.warning(
            f"There will be no validation: all that could be held out repeats training text{before}. "
            "Give other text with --val-data."
        )
    elif not split.val_files and 2 * ranges.total(split.val) < config.val_fraction * size and not store.chats:
        logger.info(
            f"Only {percent(ranges.total(split.val) / size)} of the text is held out: the rest of its share "
            "repeats text that is trained on."
        )


def percent(share: float) -> str:
    """A share that is neither none nor all never reads as either."""
    return "100%" if share == 1 else f"{min(max(share, 0.001), 0.999):.1%}"


def _describe_fit(train: TokenStream, seq_len: int) -> None:
    if train.pack and len(train) <= seq_len:
        logger.info(
            "The training text (%d tokens) does not fill --seq-len %d and is padded.", len(train), seq_len
        )
    elif not train.pack and not train.chats:
        lost = np.maximum(np.diff(train.offsets) - seq_len - 1, 0).sum() / len(train)
        if lost:
            logger.info(
                "Rows are cut to --seq-len %d, which leaves out %.1f%% of the tokens.", seq_len, 100 * lost
            )
