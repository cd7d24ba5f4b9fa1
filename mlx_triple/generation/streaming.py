"""Turn tokens into text as they arrive."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer


class TextStream:
    """Decodes one token at a time. The pieces join to what decoding all the bytes at once gives.

    A character is held back until its last byte arrives. Bytes that are not UTF-8 become U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        return self._decoder.decode(self._token_bytes(token))

    def finish(self) -> str:
        """U+FFFD if the text ends inside a character, and nothing otherwise."""
        return self._decoder.decode(b"", final=True)
