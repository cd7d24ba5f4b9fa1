"""Finding, reading and writing a tokenizer's files."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..support.storage import replacing
from . import downloads
from .vocabulary import Definition, is_standardised

logger = logging.getLogger(__name__)

DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SENTENCEPIECE, SPECIAL_TOKENS = "tokenizer.model", "special_tokens_map.json"


def locate(spec: str | Path) -> Path:
    """The `tokenizer.json` or SentencePiece model that `spec` stands for, downloaded if need be."""
    path = Path(spec).expanduser()
    if path.is_file():
        return path
    for name in (DEFINITION, SENTENCEPIECE):
        if (path / name).is_file():
            return path / name
    if spec == "minimind":
        return downloads.minimind_tokenizer()
    if path.is_dir():
        raise UserError(f"{path} holds no {DEFINITION} or {SENTENCEPIECE}")
    # A mistyped path must not be sent to the Hub, so the owner may not be a local folder.
    if (
        isinstance(spec, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", spec)
        and path.suffix not in (".json", ".model")
        and not path.parent.is_dir()
    ):
        return downloads.hub_tokenizer(
            spec, (DEFINITION, SENTENCEPIECE), (SETTINGS, SPECIAL_TOKENS, TEMPLATE)
        )
    raise UserError(
        f"no tokenizer at {spec}: give byte, minimind, a folder with a {DEFINITION}, "
        "a SentencePiece .model file, or a Hub id such as openai-community/gpt2"
    )


def read(path: Path) -> tuple[Definition, dict[str, Any]]:
    """A tokenizer's definition, and the settings that lie beside it."""
    settings: dict[str, Any] = {}
    content = path.read_bytes()
    if path.suffix == ".json":
        definition = json.loads(content)
        if path.name != DEFINITION and not {"model", "added_tokens"} <= set(definition):
            raise _unknown_format(path)
    else:
        definition, settings = _sentencepiece(path, content)
        if path.name != SENTENCEPIECE:
            return definition, settings
    for name in (SPECIAL_TOKENS, SETTINGS):
        if path.with_name(name).is_file():
            settings |= json.loads(path.with_name(name).read_bytes())
    if not settings:
        # The special tokens would be guessed from their spellings, and the chat template lost.
        if path.with_name("config.json").is_file() and is_standardised(definition):
            raise UserError(f"{path.parent} is damaged: {SETTINGS} is missing or empty")
        logger.info("%s has no %s beside it, so BOS and EOS are found by their spellings.", path, SETTINGS)
    if path.with_name(TEMPLATE).is_file():
        settings["chat_template"] = path.with_name(TEMPLATE).read_text(encoding="utf-8-sig")
    elif isinstance(templates := settings.get("chat_template"), list):
        settings["chat_template"] = {entry["name"]: entry["template"] for entry in templates}.get("default")
    return definition, settings


def _sentencepiece(path: Path, content: bytes) -> tuple[Definition, dict[str, Any]]:
    from google.protobuf.message import DecodeError

    from .sentencepiece_model import convert

    # Llama 3 keeps tiktoken's list of tokens and ranks under SentencePiece's name.
    if re.match(rb"\S+ 0\r?\n", content):
        raise _unknown_format(path)
    try:
        return convert(content)
    except (DecodeError, ValueError):
        if path.suffix != ".model":
            raise _unknown_format(path) from None
        raise


def _unknown_format(path: Path) -> UserError:
    return UserError(
        f"{path} is in no tokenizer format that can be read: give a {DEFINITION} or a SentencePiece model. "
        "transformers converts others, such as tiktoken's or a vocab.json, with save_pretrained"
    )


def write(folder: Path, definition: Definition, settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ((DEFINITION, definition), (SETTINGS, settings)):
        with replacing(folder / name) as file:
            file.write(json.dumps(content, ensure_ascii=False).encode())
