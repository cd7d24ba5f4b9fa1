"""A run of format 1 must find the tokens that it began with. The digests come from commit 31184f0."""

import hashlib
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mlx_triple.data.encoder import encode_documents
from mlx_triple.data.readers import Reader
from mlx_triple.data.sources import find_sources
from mlx_triple.data.tokenizer import Tokenizer
from mlx_triple.data.vocabulary import byte_definition
from tests.data.chats import TOOL_USE
from tests.data.support import CHAT, json_lines, write

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}[{{ m.role }}]"
    "{% if loop.last %}<think>{% endif %}{{ m.content }}{{ m.tool_calls }} </s>{% endfor %}"
)
DIGESTS = {
    ("plain", False): "781bbe93e0550ee7",
    ("plain", True): "a3d7306b90c312bf",
    ("own", False): "8ee1d28d84320f01",
    ("own", True): "d5a9e0d73311dc08",
}


def entries(folder):
    """Data of which every part is chosen or read differently today."""
    rows = [
        TOOL_USE,
        {"text": "<s>wrapped</s>"},
        {"text": "alpaca", "instruction": "a", "output": "b"},
        {"system": "French", "tools": "[]", "messages": [CHAT[1], {**CHAT[2], "weight": 0}]},
        {"prompt": "Q", "completion": [{"role": "Assistant", "content": [{"type": "python", "text": "1"}]}]},
    ]
    files = {
        "in/.gitignore": "corpus.txt",
        "in/corpus.txt": "one\r\n<|endoftext|>\r\ntwo",
        "in/valid.txt": json_lines([{"text": "rows"}] * 2),
        "in/rows.jsonl": json_lines(rows),
        "in/array.json": json.dumps([{"text": "array"}]),
        "in/code.py": "pass",
        "splits/train.txt": "train",
        "splits/val.txt": "val",
        "splits/dev.txt": "dev",
        "a.csv": 'id,text\n1,"a"\n',
        "a.bin": "i\0d\0s\0",
    }
    for name, content in files.items():
        write(folder / name, content)
    calls = [[{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {key: 1}}]}] for key in "ab"]
    pyarrow.parquet.write_table(pyarrow.table({"messages": calls}), folder / "in" / "calls.parquet")
    return [folder / name for name in ("in", "splits", "a.csv", "a.bin")]


def digest(splits, template, mask_prompt):
    tokenizer = Tokenizer(byte_definition(), {"chat_template": TEMPLATE if template == "own" else None})
    parts = [
        part for files in splits.values() for part in encode_documents(Reader(files), tokenizer, mask_prompt)
    ]
    numbers = np.concatenate([array for part in parts for array in (part.codes, part.starts)])
    return hashlib.sha256(numbers.astype("<i8").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(("template", "mask_prompt"), DIGESTS)
def test_format_1_reads_as_it_did(tmp_path, template, mask_prompt):
    assert (
        digest(find_sources(entries(tmp_path), version=1), template, mask_prompt)
        == DIGESTS[template, mask_prompt]
    )
