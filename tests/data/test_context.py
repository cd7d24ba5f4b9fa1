import itertools
import os

import numpy as np
import pytest

from mlx_triple.data import context
from mlx_triple.data.config import DataConfig
from mlx_triple.data.context import GAP, context_tokens, read_context
from mlx_triple.data.corpus import load_stream, prepare_corpus
from mlx_triple.data.holdout import quotes
from mlx_triple.errors import UserError
from tests.data.support import BOS, BYTES, EOS, json_lines, letters, prose, texts_of, write


def readable(tokens):
    return [BYTES.decode(part[part != GAP]) for part in np.split(tokens, np.flatnonzero(tokens == GAP))]


def test_a_position_leads_back_to_its_file_line_and_byte(tmp_path, tokenizer, kind):
    texts = {"a.txt": prose(40), "b.txt": "", "c.py": "the state\n\n模型\ngate"}
    for name, text in texts.items():
        write(tmp_path / name, text)
    found = read_context(tmp_path, tokenizer)
    expected = [
        [tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id] for text in texts.values() if text
    ]
    assert (
        found.tokens.tolist() == context_tokens([tmp_path], tokenizer).tolist() == expected[0] + expected[1]
    )
    assert found.locate(len(expected[0]) + 1) == (str(tmp_path / "c.py"), 1, 0)
    if kind in ("byte", "minimind"):
        for position, token in enumerate(found.tokens.tolist()):
            name, line, offset = found.locate(position)
            assert line == (tmp_path / name).read_bytes()[:offset].count(b"\n") + 1
            assert (tmp_path / name).read_bytes()[offset:].startswith(tokenizer.token_bytes(token))


@pytest.mark.parametrize("size", [600, 30_000])
def test_the_rest_of_the_book_is_read_and_the_scored_part_is_not(tmp_path, size):
    book = write(tmp_path / "book.txt", letters(size))
    corpus = prepare_corpus(DataConfig([book]), BYTES, 8)
    parts = readable(context_tokens(book, BYTES, without=corpus.val))
    assert [part for part in parts if part] == texts_of(corpus.train)
    assert (context_tokens(book, BYTES, without=load_stream(book, BYTES)) == GAP).all()


@pytest.mark.parametrize("size", [20, 150, 200, 5000])
def test_a_quoted_text_is_hidden_and_short_phrases_stay(tmp_path, size):
    text = letters(size)
    phrase = f"{letters(300, 1)}{text[5:15]}{letters(300, 2)}"
    rows = [{"text": phrase}, {"text": letters(333, 3).upper() + text + letters(333, 4).upper()}]
    scored = load_stream(write(tmp_path / "a.txt", text), BYTES)
    tokens = context_tokens(write(tmp_path / "b.jsonl", json_lines(rows)), BYTES, without=scored)
    assert tokens[: len(phrase) + 2].tolist() == [BOS, *phrase.encode(), EOS]
    assert "".join(readable(tokens[len(phrase) + 2 :])).isupper()


@pytest.mark.parametrize("size", [16, 60, 140, 191])
@pytest.mark.parametrize(
    ("scored", "other"), [*itertools.permutations(["rows", "lines", "chats"], 2), ("replies", "lines")]
)
def test_short_rows_and_replies_are_hidden_in_any_layout(tmp_path, monkeypatch, size, scored, other):
    monkeypatch.setattr(quotes, "WINDOW_BYTES", 100)
    rows = [f"X{letters(size - 2, seed).upper()}X" for seed in range(5)]

    def saved(layout, texts):
        if layout == "lines":
            return write(tmp_path / "lines.txt", "\n".join(texts))
        turns = [[{"role": "user", "content": "hi"}, {"role": "assistant", "content": t}] for t in texts]
        found = [{"text": text} for text in texts] if layout == "rows" else [{"messages": t} for t in turns]
        return write(tmp_path / f"{layout}.jsonl", json_lines(found))

    rest = letters(300, 9).strip()
    text = load_stream(saved(scored, rows), BYTES, mask_prompt=scored == "replies")
    left = "".join(readable(context_tokens(saved(other, [rest, *rows[::-1]]), BYTES, without=text)))
    assert rest[:200] in left and left.islower()


def test_too_much_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "MAX_TOKENS", 1002)
    assert len(context_tokens(write(tmp_path / "a.txt", letters(1000)), BYTES)) == 1002
    with pytest.raises(UserError, match="at most 1,002 tokens"):
        context_tokens(write(tmp_path / "a.txt", letters(1001)), BYTES)
    monkeypatch.setattr(context, "MAX_TOKENS", 4_000_000)
    # Reading the second file would give another error.
    paths = [write(tmp_path / "a.txt", letters(3000) * 1000), write(tmp_path / "b.txt", b"\xff")]
    os.truncate(paths[1], 99_000_000)
    with pytest.raises(UserError, match="at most 4,000,000 tokens"):
        context_tokens(paths, BYTES)


def test_no_files_or_empty_ones(tmp_path):
    with pytest.raises(UserError, match="needs a file"):
        context_tokens([], BYTES)
    with pytest.raises(UserError, match="empty"):
        context_tokens(write(tmp_path / "a.txt", ""), BYTES)
