"""Which tokens of a chat are scored."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from ..errors import UserError
from .chat import Chat
from .template import ChatTemplate

# A chat is tokenized whole, and written once more for each reply.
MOST_BYTES, MOST_MESSAGES = 1_000_000, 1_000
_CLOSING_TOKENS = 3  # blanks may come before the token that ends a turn
_READ_HERE = ("role", "content", "reasoning_content", "tool_calls", "weight", "tool_call_id")


def check_size(chat: Chat, text: str) -> None:
    size = len(text.encode())
    if chat.version > 1 and (size > MOST_BYTES or len(chat.messages) > MOST_MESSAGES):
        raise UserError(
            f"{chat.origin}: a chat may have {MOST_BYTES:,} bytes and {MOST_MESSAGES:,} messages, "
            f"and this one has {size:,} and {len(chat.messages):,}; split it or take it out"
        )


def choose_replies(chat: Chat, text: str, template: ChatTemplate, tally: Counter[str]) -> dict[int, bool]:
    """Whether to score each reply, by its index. `tally` counts what the template left out of `text`.

    A reply is not scored if part of it is missing, or something that it may rest on.
    """
    replies = {index: True for index, message in enumerate(chat.messages) if message["role"] == "assistant"}
    if chat.version == 1:
        return replies
    omissions = template.omissions(chat, text)
    for index in replies:
        lacks = [part for at, part in omissions if at == index or (at < index and part != "reasoning")]
        weighted = chat.messages[index].get("weight", 1) != 0
        replies[index] = weighted and not lacks
        if weighted and lacks:
            tally["unscored replies"] += 1
            tally.update(f"omitted:{part}" for part in set(lacks))
    extras = {name for message in chat.messages for name in message if name not in _READ_HERE}
    unwritten = {name for name in extras if not template.reads(name)}
    tally.update(f"unused:{name}" for name in unwritten.union(chat.unused))
    return replies


def reply_tokens(
    span: tuple[int, int], offsets: np.ndarray, ids: np.ndarray, stop_ids: Collection[int], is_last: bool
) -> slice:
    """The tokens of the characters `span`, and those that close the turn, which the model must learn too."""
    first = int(offsets[:, 1].searchsorted(span[0], side="right"))
    after = int(offsets[:, 0].searchsorted(span[1]))
    for place, token in enumerate(ids[after : after + _CLOSING_TOKENS].tolist(), after):
        if token in stop_ids:
            return slice(first, place + 1)
    # Where only text closes a turn, the last reply runs on to the chat's EOS, or none would ever stop.
    return slice(first, len(ids) if is_last else after + 1)
