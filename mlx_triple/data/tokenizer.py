"""Text to ids and back. Every kind of tokenizer becomes one `tokenizer.json`, which mlx-lm reads too."""

import copy
import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ..errors import UserError
from . import tokenizer_files, vocabulary
from .chat import PLAIN_TEMPLATE, Chat, ChatTemplate

# Put inside a special token's spelling, these noncharacters hide it from the matcher of special tokens.
# The normalizer, which runs after that matcher, takes them out again.
_HIDE = "\ufdd0\ufdd1"


class Tokenizer:
    """`definition` is the content of a `tokenizer.json`, and `settings` of its `tokenizer_config.json`."""

    def __init__(self, definition: dict[str, Any], settings: dict[str, Any]) -> None:
        self._definition, self._special_tokens = vocabulary.standardise(definition, settings)
        self._engine = tokenizers.Tokenizer.from_str(json.dumps(self._definition))
        self._engine.encode_special_tokens = True  # that is, encode their spellings as ordinary text
        self._ids: dict[str, int] = self._engine.get_vocab()
        self.vocab_size = max(self._ids.values()) + 1
        self.bos_id = self._ids[self._special_tokens["bos_token"]]
        self.eos_id = self._ids[self._special_tokens["eos_token"]]
        self.pad_id = self._ids[self._special_tokens["pad_token"]]
        self.template = ChatTemplate(settings.get("chat_template") or PLAIN_TEMPLATE, self._special_tokens)
        self.chat = bool(settings.get("trained_on_chats"))  # whether prompts go through the template
        self._is_bytes = vocabulary.is_bytes(self._definition)

    def with_chat(self, chat: bool) -> "Tokenizer":
        """This tokenizer as a run keeps it: with its chat template only if the run trains on chats."""
        kept = copy.copy(self)
        kept.chat = chat
        if not chat:
            kept.template = ChatTemplate(PLAIN_TEMPLATE, self._special_tokens)
        return kept

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special token added or recognised."""
        return self.encode_batch([text if self._is_bytes else _valid(text)])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` for many texts, on all cores."""
        if self._is_bytes:
            return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]
        encodings = self._engine.encode_batch_fast(texts, add_special_tokens=False)
        # `array` converts a list twice as fast as NumPy, and this part runs on one core.
        return [np.frombuffer(array("I", encoding.ids), np.int32) for encoding in encodings]

    def encode_prompt(self, text: str, chat: bool | None = None) -> list[int]:
        """`text` as training data began: after BOS, or as a user's turn in a run trained on chats."""
        if self.chat if chat is None else chat:
            return self.encode_chat([{"role": "user", "content": text}])
        return [self.bos_id, *self.encode(text)]

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        """A conversation, up to where the next reply begins."""
        text = self.template.render(self._hide_specials(Chat(messages)), add_generation_prompt=True)
        return self._chat_engine.encode(_valid(text), add_special_tokens=False).ids

    def encode_chats(self, chats: Sequence[Chat], mask_prompt: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each chat, and which of them to score. Only the template can write a special token."""
        chats = [self._hide_specials(chat) for chat in chats]
        texts = [self.template.render(chat) for chat in chats]
        engine = self._chat_engine
        encode = engine.encode_batch if mask_prompt else engine.encode_batch_fast  # the second has no offsets
        results = []
        for chat, text, encoding in zip(chats, texts, encode(texts, add_special_tokens=False), strict=True):
            ids = np.array(encoding.ids, np.int32)
            scored = np.full(len(ids), not mask_prompt)
            if mask_prompt:
                starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
                for start, stop in self.template.reply_spans(chat, text):
                    # The token after a reply closes the turn, and the model must learn to write it.
                    scored[stops.searchsorted(start, side="right") : starts.searchsorted(stop) + 1] = True
                if not scored.any():
                    raise UserError(f"{chat.origin}: --mask-prompt needs a message with the role assistant")
            if self.eos_id not in ids[-2:]:  # some templates put a newline after it
                ids, scored = np.append(ids, self.eos_id), np.append(scored, scored[-1:].all())
            results.append((ids, scored))
        return results

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`. Special tokens are left out, and invalid bytes become U+FFFD."""
        text = self._engine.decode([int(token) for token in ids], skip_special_tokens=True)
        return text.removeprefix(" ") if self._adds_space else text

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text, which may be part of a character. Special tokens add nothing."""
        return self._token_bytes[token] if token < self.vocab_size else b""

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """(vocabulary,): the length of `token_bytes`."""
        return np.array([len(piece) for piece in self._token_bytes])

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the ids of a text could, and survives saving and loading."""
        identity = [self._definition, self.bos_id, self.eos_id]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    def save(self, folder: str | Path) -> None:
        """Write the two files from which this package and mlx-lm get the same ids."""
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild the pipeline
            **self._special_tokens,
            "clean_up_tokenization_spaces": False,
            # transformers encodes a rendered chat as one string, so there it must recognise the spellings.
            "split_special_tokens": not self.chat,
        }
        if self.chat:
            settings |= {"chat_template": self.template.source, "trained_on_chats": True}
        tokenizer_files.write(Path(folder), self._definition, settings)

    @cached_property
    def _adds_space(self) -> bool:
        return self._engine.decode(self.encode("a")).startswith(" ")

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return vocabulary.token_bytes(self._definition, self._ids)

    @cached_property
    def _chat_engine(self) -> tokenizers.Tokenizer:
        steps = [{"type": "Replace", "pattern": {"String": _HIDE}, "content": ""}]
        if self._definition["normalizer"]:
            steps.append(self._definition["normalizer"])
        normalizer = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps({**self._definition, "normalizer": normalizer}))

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        return re.compile(vocabulary.first_characters(vocabulary.special_spellings(self._definition)))

    def _hide_specials(self, chat: Chat) -> Chat:
        def hide(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: hide(item) for name, item in value.items()}
            if isinstance(value, list):
                return [hide(item) for item in value]
            return self._spellings.sub(rf"\g<0>{_HIDE}", value) if isinstance(value, str) else value

        return chat._replace(messages=hide(chat.messages), tools=hide(chat.tools))


def _valid(text: str) -> str:
    """Python hands over a command line's invalid bytes as surrogates, which only `byte` can encode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def load_tokenizer(spec: str | Path = "byte") -> Tokenizer:
    """`byte`, `minimind`, a folder or run with a `tokenizer.json`, a SentencePiece `.model`, or a Hub id."""
    if spec == "byte":
        return Tokenizer(vocabulary.byte_definition(), {})
    path = tokenizer_files.locate(spec)
    try:
        return Tokenizer(*tokenizer_files.read(path))
    except (UserError, OSError):
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise UserError(f"{path} is damaged or is no tokenizer: {error}") from error
