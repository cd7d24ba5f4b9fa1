"""Notices of what tokenizing left out or could not spell, from counts that the token store keeps."""

import logging
from collections.abc import Mapping, Sequence

from ..errors import UserError
from .source_file import Source

logger = logging.getLogger(__name__)

LARGEST_LOSS = 0.001  # the share of a text that a tokenizer may lose, and still have its bits per byte given


def report(tally: Mapping[str, int], sources: Sequence[Source]) -> bool:
    """Log what `tally`, the sum of `Encoded.tally`, shows. False if the tokens do not spell the text."""
    name = sources[0].name + (f" and {len(sources) - 1:,} more files" if sources[1:] else "")
    notices = []
    if replies := tally.get("unscored replies"):
        notices.append(
            f"{replies:,} replies are not scored, since the tokenizer's chat template leaves out "
            f"{_counted(tally, 'omitted:')}"
        )
    if chats := tally.get("chats left out"):
        notices.append(f"{chats:,} chats have no reply to score and are left out")
        if not tally.get("tokens"):
            advice = "choose another --tokenizer" if replies else "--no-mask-prompt scores every message"
            raise UserError(f"{name}: nothing is left: {'; '.join(notices)}; {advice}")
    if unused := _counted(tally, "unused:"):
        notices.append(f"these fields are not part of the chats: {unused}")

    unknown = tally.get("unknown tokens", 0) / max(tally.get("tokens", 0), 1)
    lost = tally.get("bytes lost", 0) / max(tally.get("bytes checked", 0), 1)
    is_lossy = max(unknown, lost) > LARGEST_LOSS
    if is_lossy:
        notices.append(
            f"the tokenizer cannot spell this text, so no bits per byte are reported: {unknown:.1%} of the "
            f"tokens are unknown, and about {lost:.1%} of the bytes are dropped or changed"
        )
    for notice in notices:
        logger.warning("%s: %s.", name, notice)
    return not is_lossy


def _counted(tally: Mapping[str, int], prefix: str) -> str:
    counts = sorted((key.removeprefix(prefix), n) for key, n in tally.items() if key.startswith(prefix))
    return ", ".join(f"{key} ({count:,})" for key, count in counts)
