import io
import sys
from unittest import mock

import pytest

import mlx_triple
from mlx_triple import UserError
from mlx_triple.data.tokenizer import Tokenizer, load_tokenizer
from mlx_triple.generation import complete, generate, printable
from mlx_triple.generation.chat import Conversation
from tests.generation.support import TABLE, TEXT, Scripted

GREEDY = {"temp": 0, "max_tokens": 10}


@pytest.fixture
def piped(cli, monkeypatch):
    def run(folder, data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("chat", folder, "--temp", 0, "--max-tokens", 10, *flags)

    return run


@pytest.mark.parametrize("tokenizer", ["byte", "minimind", "sentencepiece"])
def test_a_reply_is_that_to_the_whole_conversation_and_a_turn_reads_only_itself(run_of, tokenizer):
    model, tokenizer = mlx_triple.load(run_of("triple", tokenizer, chat=True))
    conversation, unread = Conversation(model, tokenizer, system="Be brief.", **GREEDY), []
    for opening in ("Why", "\n\n", " a", "?", "字", "?!"):
        text, pieces = f"{opening} </s> <|im_end|> {TEXT[500:560]}", []
        ids = tokenizer.encode_chat([*conversation.messages, {"role": "user", "content": text}])
        assert conversation._prompt(text) == ids
        result = conversation.say(text, pieces.append)
        assert (
            "".join(pieces)
            == conversation.messages[-1]["content"]
            == generate(model, tokenizer, ids, **GREEDY)
        )
        unread.append(result.prompt_tokens - result.cached_tokens)
    assert max(unread) <= unread[0] + 16


def test_the_command_reads_a_turn_a_line_and_resets(piped, run_of):
    run = run_of(chat=True)
    conversation = Conversation(*mlx_triple.load(run), system="Hé", **GREEDY)
    first, second = (printable(conversation.say(text).samples[0].text) for text in ("Why?", "Où?"))
    data = "Why?\r\n\r\nOù?\r\n/reset\r\n/help\r\nWhy?\r\n/exit\r\nunread".encode("utf-8-sig")
    result = piped(run, data, "--system", "Hé")
    assert (result.code, result.out) == (0, f"{first}\n{second}\n{first}\n")
    assert (
        "never saw" not in result.err
        and "/reset starts again" in result.err
        and "cut at 10 tokens" in result.err
    )
    refused = piped(run, "Où?".encode("latin-1"))
    assert refused.code == 1 and "--encoding" in refused.err


def test_a_run_that_never_saw_chats_says_so_and_continues_the_text(piped, run_of):
    model, tokenizer = mlx_triple.load(run_of())
    first = generate(model, tokenizer, "One", **GREEDY)
    second = generate(model, tokenizer, f"One{first}\nTwo", **GREEDY)
    result = piped(run_of(), b"One\nTwo\n")
    assert result.out == printable(f"{first}\n{second}\n") and "never saw chats" in result.err


def test_at_a_terminal_a_full_table_and_ctrl_c_end_a_turn_and_not_the_chat(cli, run_of, monkeypatch):
    run = run_of("transformer", chat=True)
    monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: True))
    monkeypatch.setattr(
        "builtins.input", mock.Mock(side_effect=["a" * TABLE, KeyboardInterrupt, "b", EOFError])
    )
    result = cli("chat", run, "--temp", 0, "-m", 10)
    assert (result.code, result.out) == (0, printable(generate(*mlx_triple.load(run), "b", **GREEDY)) + "\n")
    assert "position table" in result.err and "/reset" in result.err


def test_an_interrupted_turn_leaves_no_trace(run_of):
    model, tokenizer = mlx_triple.load(run_of(chat=True))
    conversation = Conversation(model, tokenizer, **GREEDY)
    with pytest.raises(KeyboardInterrupt):
        conversation.say("No", mock.Mock(side_effect=KeyboardInterrupt))
    assert conversation.say("Yes").samples[0].text == generate(model, tokenizer, "Yes", **GREEDY)
    with pytest.raises(UserError, match="max-tokens"):
        Conversation(model, tokenizer, max_tokens=0)


def test_a_reply_stops_where_the_template_ends_a_turn():
    definition = load_tokenizer("byte")._definition
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<pad>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer = Tokenizer(definition, {"chat_template": template}).with_chat(True)
    (sample,) = complete(Scripted([*b"ab", tokenizer.pad_id, *b"cd"]), tokenizer, "?").samples
    assert (sample.text, sample.finish_reason) == ("ab", "stop")
