"""Documents as token codes, on all cores and in bounded memory."""

import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np

from .chat import Chat
from .readers import Document, Row
from .tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 14  # a long text is tokenized in pieces of about this size
CONTEXT_CHARACTERS = 64  # of text on either side of a cut, by which it is judged
LONGEST_WORD = 1 << 20  # past this many characters with no clean cut, any place will do
BATCH_CHARACTERS = min(os.cpu_count() or 1, 8) << 17
_CHECKED_SHARE = 32  # one in this many pieces is spelled out again, to see what the tokenizer loses
_ROW_COST = 64  # a row takes about as much memory as this many characters do

# Places to cut, best first: before the space that follows a word, then before punctuation.
_CUTS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)[^\w\s]"))


class Piece(NamedTuple):
    """Part of a text. It is encoded after `lead`, the text before it, whose own tokens are then dropped."""

    text: str
    lead: str
    lead_tokens: int
    first: bool
    last: bool


class Encoded(NamedTuple):
    codes: np.ndarray  # (N,) int32: see `stream.unpack`
    starts: np.ndarray  # where documents begin in `codes`
    chats: int
    text_bytes: int  # the UTF-8 size of the texts
    token_bytes: int  # what their tokens spell, which differs if the tokenizer alters text
    is_chat: np.ndarray  # (documents,) bool, for each of `starts`
    tally: Counter[str]  # see `tally.report`


def encode_documents(
    documents: Iterable[Document], tokenizer: Tokenizer, mask_prompt: bool
) -> Iterator[Encoded]:
    """Each text as BOS, its tokens and EOS, and each chat as its template writes it.

    Empty texts vanish, and so do chats with nothing to score, which are counted.
    """
    pending: deque[Future[Encoded]] = deque()
    # The tokenizer spreads a batch over the cores. A second batch in flight keeps them busy while Python
    # reads the next one and unpacks the last.
    with ThreadPoolExecutor(2) as pool:
        for batch in _batches(documents, tokenizer):
            pending.append(pool.submit(_encode, batch, tokenizer, mask_prompt))
            if len(pending) > 2:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _batches(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[Piece | Chat]]:
    batch: list[Piece | Chat] = []
    size = 0
    for document in _unwrapped(documents, tokenizer):
        items: Iterable[Piece | Chat]
        if isinstance(document, Chat):
            items = (document,)
        elif isinstance(document, Row) and len(text := document.text) < PIECE_CHARACTERS and text.strip():
            # Most rows are one piece, and Python's time on each row is what the tokenizer waits for.
            items = (Piece(text, "", 0, True, True),)
        else:
            items = _pieces(document, tokenizer)
        for item in items:
            batch.append(item)
            if isinstance(item, Piece):
                size += _ROW_COST + len(item.text)
            else:
                size += _ROW_COST + sum(len(str(part)) for turn in item.messages for part in turn.values())
                size += len(str(item.tools))
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _unwrapped(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Document]:
    """A row that spells out the tokenizer's own BOS and EOS around it is the documents between those."""
    bos, eos = tokenizer.special_tokens["bos_token"], tokenizer.special_tokens["eos_token"]
    joint = re.compile(re.escape(eos) if bos == eos else rf"{re.escape(eos)}\s*{re.escape(bos)}")
    for document in documents:
        text = document.text.strip() if isinstance(document, Row) else ""
        if text.startswith(bos) and text.endswith(eos):
            yield from map(Row, joint.split(text[len(bos) : -len(eos)]))
        else:
            yield document


def _pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Cut a text where its tokens come out as they would for the whole."""
    text, lead, lead_tokens, first = "", "", 0, True
    searched = PIECE_CHARACTERS
    for block in blocks:
        text += block
        start = 0
        while len(text) >= searched + PIECE_CHARACTERS:
            cut = _clean_cut(text, searched, tokenizer)
            if cut is None and searched - start < LONGEST_WORD:
                searched += PIECE_CHARACTERS - CONTEXT_CHARACTERS
                continue
            place, tokens = cut or (searched, 0)
            yield Piece(text[start:place], lead, lead_tokens, first, last=False)
            # After a forced cut, a lead could merge with the text and take some of it along.
            lead, lead_tokens = text[place - CONTEXT_CHARACTERS : place] if cut else "", tokens
            start, searched, first = place, place + PIECE_CHARACTERS, False
        text, searched = text[start:], searched - start
    if not first or (text and not text.isspace()):
        yield Piece(text, lead, lead_tokens, first, last=True)


def _clean_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place after `start` where what follows changes no earlier token, and the size of its lead."""
    for pattern in _CUTS:
        for match in islice(pattern.finditer(text, start, start + PIECE_CHARACTERS - CONTEXT_CHARACTERS), 8):
            place = match.start()
            lead = tokenizer.encode(text[place - CONTEXT_CHARACTERS : place])
            if (
                tokenizer.encode(text[place - CONTEXT_CHARACTERS : place + CONTEXT_CHARACTERS])[: len(lead)]
                == lead
            ):
                return place, len(lead)
    return None


def _encode(batch: list[Piece | Chat], tokenizer: Tokenizer, mask_prompt: bool) -> Encoded:
    pieces = [item for item in batch if isinstance(item, Piece)]
    chats = [item for item in batch if isinstance(item, Chat)]
    encoded = tokenizer.encode_batch([piece.lead + piece.text for piece in pieces])
    texts = [
        ids[piece.lead_tokens :] if piece.lead_tokens else ids
        for piece, ids in zip(pieces, encoded, strict=True)
    ]
    next_text = iter(texts).__next__
    tally = _spelling_check(pieces[::_CHECKED_SHARE], texts[::_CHECKED_SHARE], tokenizer)
    next_chat = iter(tokenizer.encode_chats(chats, mask_prompt, tally) if chats else []).__next__

    bos, eos = np.array([~tokenizer.bos_id], np.int32), np.array([tokenizer.eos_id], np.int32)
    parts = [np.empty(0, np.int32)]
    starts, is_chat, length = [], [], 0
    for item in batch:
        if isinstance(item, Chat):
            ids, scored = next_chat()
            scored[0] = False
            if not scored.any():
                tally["chats left out"] += 1
                continue
            ids, first, last = np.where(scored, ids, ~ids), False, False
            starts.append(length)
            is_chat.append(True)
        else:
            ids, first, last = next_text(), item.first, item.last
        if first:
            starts.append(length)
            is_chat.append(False)
            parts.append(bos)
        parts.append(ids)
        if last:
            parts.append(eos)
        length += first + len(ids) + last
    codes = np.concatenate(parts, dtype=np.int32)
    tally["tokens"] = length
    if (unknown := tokenizer.unknown_id) not in (None, tokenizer.bos_id, tokenizer.eos_id):
        tally["unknown tokens"] = int(np.count_nonzero(np.maximum(codes, ~codes) == unknown))
    return Encoded(
        codes,
        np.array(starts, np.int64),
        sum(is_chat),
        sum(len(piece.text.encode()) for piece in pieces),
        int(tokenizer.byte_lengths.take(np.concatenate(texts)).sum()) if texts else 0,
        np.array(is_chat, bool),
        tally,
    )


def _spelling_check(pieces: list[Piece], ids: list[np.ndarray], tokenizer: Tokenizer) -> Counter[str]:
    """How many bytes of some texts have no counterpart in what their tokens spell."""
    if not pieces or tokenizer.is_bytes:
        return Counter()
    text = "".join(piece.text for piece in pieces).encode()
    spelled = b"".join(map(tokenizer.token_bytes, np.concatenate(ids).tolist()))
    given, kept = (np.bincount(np.frombuffer(part, np.uint8), minlength=256) for part in (text, spelled))
    return Counter({"bytes checked": len(text), "bytes lost": int(np.maximum(given - kept, 0).sum())})
