"""From the data settings to training and validation streams."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .batches import eval_batches
from .config import DataConfig
from .fingerprints import changes, fingerprint
from .readers import Progress
from .sources import Source, find_sources
from .store import Store, open_store
from .stream import TokenStream, hold_out
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Corpus(NamedTuple):
    train: TokenStream
    val: TokenStream
    fingerprints: dict[str, str]  # a digest of each file's content, by name
    tokenizer: Tokenizer  # the one to save: it has a chat template only if the data has chats

    def check_unchanged(self, saved: Mapping[str, str]) -> None:
        """Refuse data that differs from the `fingerprints` of an earlier start, naming the files."""
        _check_unchanged(saved, self.fingerprints)


def _check_unchanged(saved: Mapping[str, str], now: Mapping[str, str]) -> None:
    if changed := changes(saved, now):
        raise UserError(f"the data is not what this run was trained on: {changed}")


def prepare_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    seq_len: int,
    progress: Progress | None = None,
    unchanged: Mapping[str, str] | None = None,
) -> Corpus:
    """Tokenize the data, or find it in the cache, and set validation data apart.

    Data that differs from `unchanged`, the fingerprints of an earlier start, is refused before tokenizing.
    """
    find = partial(
        find_sources, encoding=config.encoding, text_field=config.text_field, version=config.version
    )
    named_val = find(config.val_data, scoring=True)["valid"] if config.val_data else []
    found = find(config.data)
    val_sources = named_val or found["valid"]
    train_sources = _without(found["train"], val_sources)
    if unchanged is not None:
        _check_unchanged(unchanged, fingerprint(train_sources) | fingerprint(val_sources))
    store = open_store(train_sources, tokenizer, config.replies_only, progress)
    if config.mask_prompt and not store.chats:
        raise UserError(
            "--mask-prompt needs 'messages' or 'prompt' and 'completion' rows, and the data has none"
        )
    tokenizer = tokenizer.with_chat(store.chats > 0)
    train, fingerprints = _stream(store, tokenizer, config.pack), store.fingerprints
    if val_sources:
        store = open_store(val_sources, tokenizer, config.replies_only, progress)
        val, fingerprints = _stream(store, tokenizer, config.pack), fingerprints | store.fingerprints
    else:
        train, val = hold_out(train, store.bounds, config.val_fraction, whole_documents=store.chats > 0)
    _check_fit(train, val, seq_len)
    return Corpus(train, val, fingerprints, tokenizer)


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
    config = DataConfig(paths, encoding=encoding)  # type: ignore[arg-type]
    sources = find_sources(config.data, encoding, scoring=split == "valid", text_field=text_field)[split]
    return _stream(open_store(sources, tokenizer, mask_prompt, progress), tokenizer, pack)


def _without(train: list[Source], val: list[Source]) -> list[Source]:
    """The training files less the validation files, as when one of those lies in the training folder."""
    held = {source.path.resolve() for source in val}
    kept = [source for source in train if source.path.resolve() not in held]
    if not kept:
        logger.warning("The validation data is the training data, so its loss measures memorising.")
    return kept or train


def _stream(store: Store, tokenizer: Tokenizer, pack: bool) -> TokenStream:
    bounds = store.bounds[[0, -1]] if pack else store.bounds
    spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
    byte_lengths = tokenizer.byte_lengths * store.byte_scale if store.faithful else None
    return TokenStream(store.codes, spans, tokenizer.pad_id, pack, byte_lengths)


def _check_fit(train: TokenStream, val: TokenStream, seq_len: int) -> None:
    for name, stream in (("training", train), ("validation", val)):
        if not any(batch.weights.any() for batch in eval_batches(stream, 16, seq_len)):
            advice = "give more rows" if stream.pack else f"no reply begins within --seq-len {seq_len}"
            raise UserError(f"--mask-prompt leaves nothing to score in the {name} data: {advice}")
    if not train.pack:
        lost = np.maximum(np.diff(train.offsets) - seq_len - 1, 0).sum() / len(train)
        if lost:
            logger.info(
                "Rows are cut to --seq-len %d, which leaves out %.1f%% of the tokens.", seq_len, 100 * lost
            )
    elif len(train) <= seq_len:
        logger.info(
            "The training text (%d tokens) does not fill --seq-len %d and is padded.", len(train), seq_len
        )
