"""The content of a `tokenizer.json`: one for bytes, any other fitted for training, and its tokens."""

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

Definition = dict[str, Any]

SPACE_MARK = "\u2581"
_BYTE_PIECE = "0x[0-9A-F]{2}>"

# For each role: the settings that may name its token, then the spellings that give it away.
_ROLES = {
    "eos_token": (("eos_token", "sep_token"), ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]")),
    "bos_token": (("bos_token", "cls_token"), ("<s>", "<|begin_of_text|>", "<bos>", "[CLS]")),
    "pad_token": (("pad_token",), ("<pad>", "[PAD]")),
}


@cache
def _byte_symbols() -> dict[str, int]:
    """The ByteLevel alphabet: a printable byte is its own character, and the others follow from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(symbol) for symbol in alphabet if ord(symbol) < 256]
    return dict(zip(alphabet, printable + sorted(set(range(256)) - set(printable)), strict=True))


def byte_definition() -> Definition:
    """Ids 0 to 255 are bytes; 256 is PAD, 257 BOS and 258 EOS."""
    engine = tokenizers.Tokenizer(models.BPE(_byte_symbols(), []))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.decoder = decoders.ByteLevel()
    engine.add_special_tokens(["<pad>", "<s>", "</s>"])
    return json.loads(engine.to_str())


def is_bytes(definition: Definition) -> bool:
    """Whether the ids of a text are its UTF-8 bytes."""
    plain = byte_definition()
    return all(definition[part] == plain[part] for part in ("model", "normalizer", "pre_tokenizer")) and all(
        token["special"] for token in definition["added_tokens"]
    )


def standardise(definition: Definition, settings: dict[str, Any]) -> tuple[Definition, dict[str, str]]:
    """The definition that we train with and save, and the spellings of its BOS, EOS and PAD.

    It never cuts, pads or randomises, and its only addition to a text is BOS. Applied twice, it changes
    nothing more.
    """
    engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
    engine.no_padding()
    engine.no_truncation()
    specials = [token.content for token in engine.get_added_tokens_decoder().values() if token.special]
    roles: dict[str, str] = {}
    for role, (keys, usual) in _ROLES.items():
        named = [settings[key] for key in keys if settings.get(key)]
        spellings = [token["content"] if isinstance(token, dict) else token for token in named]
        spellings += [spelling for spelling in usual if spelling in specials]
        roles[role] = spellings[0] if spellings else roles.get("eos_token", "</s>")
    engine.add_special_tokens([spelling for spelling in roles.values() if spelling not in specials])
    bos = engine.token_to_id(roles["bos_token"])
    engine.post_processor = processors.TemplateProcessing(
        single="BOS $A", pair="BOS $A $B", special_tokens=[{"id": "BOS", "ids": [bos], "tokens": ["BOS"]}]
    )

    definition = json.loads(engine.to_str())
    for token in definition["added_tokens"]:
        token["normalized"] &= not token["special"]
    if (definition["decoder"] or {}).get("type") == "ByteLevel":
        # For a bare ByteLevel, mlx-lm picks a detokenizer that drops a leading space and garbles byte 0.
        definition["decoder"] = {"type": "Sequence", "decoders": [definition["decoder"]]}
    model = definition["model"]
    if model["type"] == "BPE":
        model["dropout"] = None
    if model["type"] != "BPE" or model["ignore_merges"]:
        _break_spellings(definition)
    return definition, roles


def is_standardised(definition: Definition) -> bool:
    """Whether `standardise` wrote this definition, as it did that of every run."""
    return list((definition.get("post_processor") or {}).get("special_tokens", ())) == ["BOS"]


def special_spellings(definition: Definition) -> list[str]:
    return [token["content"] for token in definition["added_tokens"] if token["special"]]


def first_characters(spellings: Iterable[str]) -> str:
    """A regular expression for the first character of any of the spellings."""
    return "|".join(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})" for spelling in spellings)


def _break_spellings(definition: Definition) -> None:
    """Keep a model that looks up whole strings from finding a special or byte token's spelling in text."""
    pattern = first_characters(special_spellings(definition)) + f"|<(?={_BYTE_PIECE})"
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    current = definition["pre_tokenizer"]
    steps = current.get("pretokenizers", [current]) if current else []
    if split not in steps:
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*steps, split]}


def token_bytes(definition: Definition, ids: dict[str, int]) -> list[bytes]:
    """The bytes that each id adds to a text. A special token adds none."""
    model, symbols = definition["model"], _byte_symbols()
    byte_level = '"ByteLevel"' in json.dumps([definition["pre_tokenizer"], definition["decoder"]])
    prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def spell(piece: str) -> bytes:
        ending = b""
        if suffix and piece.endswith(suffix):
            piece, ending = piece.removesuffix(suffix), b" "
        if byte_level and all(symbol in symbols for symbol in piece):
            return bytes(symbols[symbol] for symbol in piece) + ending
        if model.get("byte_fallback") and re.fullmatch(f"<{_BYTE_PIECE}", piece):
            return bytes.fromhex(piece[3:5])
        if prefix:
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
        return piece.replace(SPACE_MARK, " ").encode() + ending

    table = [b""] * (max(ids.values()) + 1)
    for piece, token in ids.items():
        table[token] = spell(piece)
    for added in definition["added_tokens"]:
        table[added["id"]] = b"" if added["special"] else added["content"].encode()
    return table
