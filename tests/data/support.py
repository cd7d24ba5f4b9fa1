"""Small corpora for the data tests."""

import json
import random
import string

import numpy as np

from mlx_triple.data.corpus import load_stream
from mlx_triple.data.tokenizer import load_tokenizer

BYTES = load_tokenizer("byte")
PAD, BOS, EOS = 256, 257, 258

AWKWARD = (
    "  Naïve café,\tdéjà vu.\n\n\n中文，标点。😀 e\u0301 ﬁ \u2028\u00a0\x00 "
    "<s></s><pad><unk><0x41><|im_start|><|im_end|><|endoftext|> it's 12345   "
)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "Four."},
    {"role": "user", "content": "Say Four. again"},
    {"role": "assistant", "content": "It is 四, four."},
]


def prose(words, seed=0):
    """Made-up text with words, punctuation, numbers, runs of blanks and Chinese."""
    draw = random.Random(seed)
    stems = [
        "the",
        "state",
        "memory",
        "read",
        "écrit",
        "token",
        "gate",
        "scan",
        "it's",
        "1234",
        "模型",
        "记忆",
    ]
    gaps = [" "] * 12 + [", ", ". ", ".\n", ".\n\n", "   ", "\n  ", "\t", "，", ""]
    endings = ["", "", "s", "ed", "ing"]
    return "".join(draw.choice(stems) + draw.choice(endings) + draw.choice(gaps) for _ in range(words))


def letters(count, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=count))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def ids_of(stream):
    return stream.read(0, len(stream))[0].tolist()


def texts_of(stream, tokenizer=BYTES):
    """The text of each segment."""
    return [tokenizer.decode(ids) for ids in stream.segments()]


def phrases(stream, tokenizer=BYTES):
    """Ten random letters come twice only in a copy."""
    return [text[at : at + 10] for text in texts_of(stream, tokenizer) for at in range(len(text) - 9)]


def assert_unseen(val, *trained, tokenizer=BYTES):
    held = phrases(val, tokenizer)
    assert held and not {phrase for stream in trained for phrase in phrases(stream, tokenizer)} & set(held)


def documents_of(stream):
    """The texts of a stream of bytes."""
    ids = np.array(ids_of(stream))
    return [BYTES.decode(part) for part in np.split(ids, np.flatnonzero(ids == BOS)[1:])]


def read_documents(*paths, **options):
    return documents_of(load_stream(paths, BYTES, **options))
