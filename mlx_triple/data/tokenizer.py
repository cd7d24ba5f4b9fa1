"""Text to ids and back. Every kind of tokenizer becomes one `tokenizer.json`, which mlx-lm reads too."""

import copy
import hashlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ..errors import UserError
from . import tokenizer_files, vocabulary
from .chat import Chat, to_chat
from .replies import check_size, choose_replies, reply_tokens
from .template import PLAIN_TEMPLATE, ChatTemplate

# Put inside a special token's spelling, these noncharacters hide it from the matcher of special tokens.
# The normalizer, which runs after that matcher, takes them out again.
_HIDE = "\ufdd0\ufdd1"
# Where a run that saw no chats keeps the template for tuning. mlx-lm would apply a `chat_template`.
_KEPT_TEMPLATE = "chat_template_for_tuning"


class Tokenizer:
    """`definition` is the content of a `tokenizer.json`, and `settings` of its `tokenizer_config.json`."""

    def __init__(self, definition: dict[str, Any], settings: dict[str, Any]) -> None:
        self._definition, self.special_tokens = vocabulary.standardise(definition, settings)
        self._engine = tokenizers.Tokenizer.from_str(json.dumps(self._definition))
        self._engine.encode_special_tokens = True  # that is, encode their spellings as ordinary text
        self._ids: dict[str, int] = self._engine.get_vocab()
        self.vocab_size = max(self._ids.values()) + 1
        self.bos_id = self._ids[self.special_tokens["bos_token"]]
        self.eos_id = self._ids[self.special_tokens["eos_token"]]
        self.pad_id = self._ids[self.special_tokens["pad_token"]]
        template = settings.get("chat_template") or settings.get(_KEPT_TEMPLATE) or PLAIN_TEMPLATE
        self.template = ChatTemplate(template, self.special_tokens)
        self.chat = bool(settings.get("trained_on_chats"))  # whether prompts go through the template
        self.is_bytes = vocabulary.is_bytes(self._definition)

    def with_chat(self, chat: bool) -> "Tokenizer":
        """This tokenizer as a run keeps it: prompts go through its template only if the run saw chats."""
        kept = copy.copy(self)
        kept.chat = chat
        return kept

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end generation: EOS, and in a run that saw chats, whatever ends a turn."""
        return self._turn_ends if self.chat else (self.eos_id,)

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special token added or recognised."""
        return self.encode_batch([text if self.is_bytes else _valid(text)])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` for many texts, on all cores."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]
        encodings = self._engine.encode_batch_fast(texts, add_special_tokens=False)
        # `array` converts a list twice as fast as NumPy, and this part runs on one core.
        return [np.frombuffer(array("I", encoding.ids), np.int32) for encoding in encodings]

    def encode_prompt(self, text: str, chat: bool | None = None) -> list[int]:
        """`text` as training data began: after BOS, or as a user's turn in a run trained on chats."""
        if self.chat if chat is None else chat:
            return self.encode_chat([{"role": "user", "content": _valid(text)}])
        return [self.bos_id, *self.encode(text)]

    def encode_chat(self, messages: list[dict[str, Any]] | Chat) -> list[int]:
        """A conversation, up to where the next reply begins."""
        chat = self._hide_specials(messages if isinstance(messages, Chat) else to_chat(messages))
        text = self.template.render(chat, add_generation_prompt=True)
        # Templates leave earlier thoughts out on purpose.
        if lost := [part for _, part in self.template.omissions(chat, text) if part != "reasoning"]:
            raise UserError(f"{chat.origin}: this run's chat template cannot write {lost[0]}")
        return self._chat_engine.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_chats(
        self, chats: Sequence[Chat], mask_prompt: bool, tally: Counter[str] | None = None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each chat, and which of them to score. Only the template can write a special token.

        `tally` counts what the template leaves out.
        """
        tally = Counter() if tally is None else tally
        chats = [self._hide_specials(chat) for chat in chats]
        texts = [self.template.render(chat) for chat in chats]
        for chat, text in zip(chats, texts, strict=True):
            check_size(chat, text)
        encodings = self._chat_engine.encode_batch(texts, add_special_tokens=False)
        results = []
        for chat, text, encoding in zip(chats, texts, encodings, strict=True):
            ids, offsets = np.array(encoding.ids, np.int32), np.array(encoding.offsets).reshape(-1, 2)
            scored = np.full(len(ids), not mask_prompt)
            for index, wanted in choose_replies(chat, text, self.template, tally).items():
                if wanted == mask_prompt:
                    span = self.template.reply_span(chat, index, text)
                    # Format 1 took the one token after a reply for its end.
                    ends = self._turn_ends if chat.version > 1 else ()
                    is_last = chat.version > 1 and index == len(chat.messages) - 1
                    scored[reply_tokens(span, offsets, ids, ends, is_last)] = wanted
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
    def unknown_id(self) -> int | None:
        """The token that stands for text with no spelling, if the tokenizer has one."""
        model = self._definition["model"]
        return model.get("unk_id", self._ids.get(model.get("unk_token")))

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the ids of a text could, and survives saving and loading."""
        identity = [self._definition, self.bos_id, self.eos_id]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

    def save(self, folder: str | Path) -> None:
        """Write the two files from which this package and mlx-lm get the same ids."""
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild the pipeline
            **self.special_tokens,
            "clean_up_tokenization_spaces": False,
            # transformers encodes a rendered chat as one string, so there it must recognise the spellings.
            "split_special_tokens": not self.chat,
        }
        if self.chat:
            settings |= {"chat_template": self.template.source, "trained_on_chats": True}
        elif self.template.source != PLAIN_TEMPLATE:
            settings[_KEPT_TEMPLATE] = self.template.source
        tokenizer_files.write(Path(folder), self._definition, settings)

    @cached_property
    def _turn_ends(self) -> tuple[int, ...]:
        """EOS, and the first token after a reply if that is a marker such as `<end_of_turn>`."""
        ends = {self.eos_id}
        for closing in self.template.closings:
            ids = self._chat_engine.encode(closing, add_special_tokens=False).ids
            first = next((token for token in ids if not self.token_bytes(token).isspace()), self.eos_id)
            if first != self.unknown_id and re.fullmatch(rb"|<.+>|\[.+\]", self.token_bytes(first)):
                ends.add(first)
        return tuple(sorted(ends))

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
