"""The files that a run of format 1 chose, and how it read them, so that it resumes on the same tokens.

Such a run has read its data once without a mistake, so nothing is checked here.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from .chat import Chat
from .json_rows import json_rows
from .source_file import Source, text_blocks
from .tables import parquet_rows

# For chats in the validation data of a run that kept no template.
PLAIN_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}"
    "{{ message['role'] + ':\\n' + (message['content'] or '') }}"
    "{% if 'tool_calls' in message and message['tool_calls'] %}{{ message['tool_calls'] | tojson }}"
    "{% endif %}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)

_FIELDS = ("messages", "prompt", "completion", "text", "tools")
_IN_FOLDERS = re.compile(
    r"\.(?:(?:txt|text|md|rst|raw|tokens|jsonl|ndjson)(?:\.gz)?|json\.gz|parquet)$", re.I
)
_SPLIT = re.compile(r"(?:\w+\.)?(train|val|test)(?:(?<=val)id(?:ation)?)?(?:[-_]\d[^.]*)?(?:\.|$)", re.I)


def choose(folder: Path, files: list[Path], scoring: bool) -> dict[str, list[Path]]:
    parts: dict[str, list[Path]] = {"train": [], "val": [], "test": [], "": []}
    files = [file for file in files if _IN_FOLDERS.search(file.name)]
    for file in files:
        named = next(filter(None, map(_SPLIT.match, file.relative_to(folder).parts)), None)
        parts[named[1].lower() if named else ""].append(file)
    train, val, test, _ = parts.values()
    if scoring and sum(map(bool, (train, val, test))) > 1:
        return {"valid": val or test}
    return {"train": train, "valid": val} if train and (val or test) else {"train": files}


def documents(source: Source, file: IO[bytes]) -> Iterator[Iterable[str] | Chat]:
    if source.format == "json":
        rows = json_rows(source.name, text_blocks(source, file))
    elif source.format == "parquet":
        rows = parquet_rows(source.name, file, lambda columns: [name for name in _FIELDS if name in columns])
    else:
        yield text_blocks(source, file)
        return
    for origin, row in rows:
        messages = row.get("messages")
        if messages is None and row.get("prompt") is not None and row.get("completion") is not None:
            messages = _turns(row["prompt"], "user") + _turns(row["completion"], "assistant")
        if messages is None:
            yield (row["text"],)
        else:
            yield Chat([_message(message) for message in messages], row.get("tools"), origin, version=1)


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(message: dict[str, Any]) -> dict[str, Any]:
    message = {name: value for name, value in message.items() if value is not None}
    content = message.get("content", "")
    return message | {
        "role": message["role"].strip().lower().replace("developer", "system"),
        "content": content if isinstance(content, str) else "".join(part["text"] for part in content),
    }
