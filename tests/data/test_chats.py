import copy
import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from mlx_triple.data.chat import to_chat
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import load_stream, prepare_corpus
from mlx_triple.data.readers import Reader
from mlx_triple.data.sources import find_sources
from mlx_triple.data.tokenizer import Tokenizer, load_tokenizer
from mlx_triple.data.vocabulary import byte_definition
from mlx_triple.errors import UserError
from tests.data.chats import CALL, TIDE, TOOL_USE
from tests.data.support import BYTES, CHAT, EOS, json_lines, write

SYSTEM, ASK, REPLY, ASK_AGAIN, LAST = (message["content"] for message in CHAT)
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
END = 259  # the id of <end> in `with_template`


def with_template(template):
    definition = byte_definition()
    definition["added_tokens"].append({**definition["added_tokens"][0], "id": END, "content": "<end>"})
    return Tokenizer(definition, {"chat_template": template})


def scored_text(tokenizer, row, mask_prompt=True):
    """The scored tokens of a row, with $ for EOS and # for any other special token."""
    [(ids, scored)] = tokenizer.encode_chats([to_chat(row)], mask_prompt)
    marks = {tokenizer.eos_id: b"$"}
    return b"".join(tokenizer.token_bytes(t) or marks.get(t, b"#") for t in ids[scored].tolist()).decode()


def chats_in(path):
    return list(Reader(find_sources([path])["train"]))


@pytest.mark.parametrize(
    "row",
    [
        CHAT,
        {"messages": CHAT},
        {"conversations": CHAT},
        {"Messages": json.dumps(CHAT)},
        {"system": SYSTEM, "messages": CHAT[1:]},
        {"system": SYSTEM, "messages": CHAT},
        {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT]},
        {
            "messages": [
                {"Role": m["role"].replace("system", "Developer"), "Content": m["content"]} for m in CHAT
            ]
        },
        {"messages": [{**m, "content": [{"type": "text", "value": m["content"]}]} for m in CHAT]},
        {"messages": [{**m, "content": [{"type": "text", "text": c} for c in m["content"]]} for m in CHAT]},
        {"system": SYSTEM, "history": [[ASK, REPLY]], "instruction": ASK_AGAIN, "input": "", "output": LAST},
        {"prompt": CHAT[:4], "completion": LAST},
    ],
)
def test_every_layout_gives_the_same_messages_in_every_format(tmp_path, row):
    given = copy.deepcopy(row)
    assert to_chat(row)[:2] == (CHAT, None) and row == given
    paths = [
        write(tmp_path / "a.jsonl", json_lines([row] * 2)),
        write(tmp_path / "a.json", json.dumps([row] * 2)),
    ]
    if isinstance(row, dict):
        paths += [tmp_path / "a.parquet", tmp_path / "a.csv"]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 2), paths[2])
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        with paths[3].open("w", newline="") as file:
            csv.writer(file).writerows([list(row), cells, [""] * len(row), cells])
    for path in paths:
        assert [(chat.messages, chat.unused) for chat in chats_in(path)] == [(CHAT, ())] * 2, path.name


def test_alpacas_input_follows_its_instruction():
    chat = to_chat({"instruction": "Add.", "input": "2, 2", "output": 4, "text": "Below is", "id": 7})
    assert [message["content"] for message in chat.messages] == ["Add.\n\n2, 2", "4"]
    assert chat.unused == ("text", "id")


def test_half_a_pair_is_never_trained_as_a_whole_one(tmp_path):
    assert scored_text(BYTES, {"prompt": "Q", "completion": ""}) == ""
    with pytest.raises(UserError, match="'instruction' is null"):
        chats_in(write(tmp_path / "a.jsonl", json_lines([{"instruction": None, "input": "", "output": "A"}])))


def test_every_way_to_write_tools_gives_the_same_chat():
    system, ask, _, result, reply = TOOL_USE["messages"]
    spelled = {"name": "tide", "arguments": json.dumps(CALL["arguments"])}
    thought = [{"type": "thinking", "thinking": "Read it."}, {"type": "text", "text": "At 06:10."}]
    rows = [
        [
            {**system, "tools": json.dumps([TIDE])},
            ask,
            {"role": "assistant", "tool_calls": json.dumps([CALL])},
        ],
        [
            {**system, "functions": [TIDE]},
            ask,
            {"role": "assistant", "content": None, "function_call": spelled},
        ],
        {
            "tools": json.dumps([TIDE]),
            "messages": [system, ask, {"from": "function_call", "value": json.dumps(CALL)}],
        },
    ]
    for row in rows:
        messages = row if isinstance(row, list) else row["messages"]
        messages += [
            {**result, "role": "observation"},
            {**reply, "reasoning_content": None, "content": thought},
        ]
        assert to_chat(row)[:2] == (TOOL_USE["messages"], TOOL_USE["tools"])


def test_parquets_nulls_do_not_enter_a_calls_arguments(tmp_path):
    arguments = [{"port": "Quay"}, {"day": "Monday"}]
    calls = [
        [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": given}]}] for given in arguments
    ]
    pyarrow.parquet.write_table(pyarrow.table({"messages": calls}), tmp_path / "a.parquet")
    read = [
        chat.messages[0]["tool_calls"][0]["function"]["arguments"]
        for chat in chats_in(tmp_path / "a.parquet")
    ]
    assert read == arguments


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"content": [{"type": "python", "text": "2+3"}]}, "a part of type 'python'"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "a part of type 'image_url'"),
        ({"weight": 0.5}, "'weight' is 0 or 1"),
        ({"tool_calls": "tide()"}, "'tool_calls' is a string that cannot be read as JSON"),
        ({"tools": ["tide"]}, "each of 'tools' must be an object with a 'name'"),
        ({"tool_calls": [{"name": "f", "arguments": "[" * 500 + "]" * 500}]}, "nested more than 64 deep"),
        ({"tool_calls": [{"name": "\ud83d"}]}, "lone surrogate"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(fields, message):
    with pytest.raises(UserError, match=f"row 3: .*{message}"):
        to_chat([{"role": "assistant", "content": "a", **fields}], "row 3")


def test_the_plain_template_writes_every_part():
    call = f"<tool_call>{json.dumps(CALL)}</tool_call>$"
    reply = "<think>Read it.</think>\nAt 06:10.$"
    assert scored_text(BYTES, TOOL_USE) == call + reply
    assert scored_text(BYTES, TOOL_USE, mask_prompt=False) == (
        f"#tools:\n{json.dumps(TIDE)}\nsystem:\nBe brief.\nuser:\nWhen?\n"
        f"assistant:\n{call}tool:\n06:10\nassistant:\n{reply}"
    )


def test_miniminds_template_writes_every_part(shared_data):
    assert scored_text(load_tokenizer(shared_data / "minimind"), TOOL_USE) == (
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>$Read it.\n</think>\n\nAt 06:10.$"
    )


def test_replies_that_rest_on_what_a_template_drops_are_counted_and_not_scored(tmp_path, caplog):
    tokenizer = with_template(
        "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    kept = {"id": 1, "messages": [{**CHAT[1], "name": "Ann"}, CHAT[2]]}
    path = write(tmp_path / "a.jsonl", json_lines([TOOL_USE, kept]))
    stream = load_stream(path, tokenizer, mask_prompt=True)
    ids, scored = stream.read(0, len(stream))
    assert ids[scored].tolist() == [*b"Four.", EOS]
    assert "2 replies are not scored" in caplog.text and "1 chats have no reply" in caplog.text
    assert "reasoning (1), system messages (2), tool calls (2), tool results (1), tools (2)" in caplog.text
    assert "not part of the chats: id (1), name (1)" in caplog.text
    with pytest.raises(UserError, match=r"nothing is left.*another --tokenizer"):
        load_stream(write(tmp_path / "b.jsonl", json_lines([TOOL_USE])), tokenizer, mask_prompt=True)
    with pytest.raises(UserError, match="cannot write system messages"):
        tokenizer.encode_chat(CHAT)


def test_a_reply_of_weight_0_is_never_scored():
    row = [*CHAT[:2], {**CHAT[2], "weight": 0}, CHAT[3], {**CHAT[4], "weight": 1}]
    assert scored_text(BYTES, row) == f"{LAST}$"
    assert "assistant:\nuser:" in scored_text(BYTES, row, mask_prompt=False)


def test_scoring_starts_where_the_generation_prompt_ends():
    tokenizer = with_template(
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' and loop.last %}<think></think>"
        "{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    assert scored_text(tokenizer, CHAT) == f"{REPLY}$<think></think>{LAST}$"


@pytest.mark.parametrize(
    ("closing", "stops", "scored"),
    [
        ("<end>\n", (EOS, END), f"{REPLY}#{LAST}#"),
        (" </s>", (EOS,), f"{REPLY} ${LAST} $"),
        ("\n---\n", (EOS,), f"{REPLY}\n{LAST}\n---\n$"),
    ],
)
def test_a_model_learns_to_write_what_stops_it(tmp_path, closing, stops, scored):
    tokenizer = with_template(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}" + closing + "{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    assert scored_text(tokenizer, CHAT) == scored
    assert tokenizer.stop_ids == (EOS,)
    tokenizer.with_chat(True).save(tmp_path)
    assert load_tokenizer(tmp_path).stop_ids == stops


@pytest.mark.parametrize(("mask_prompt", "prompt_is_scored"), [(None, False), (False, True)])
def test_only_replies_are_scored_by_default(tmp_path, mask_prompt, prompt_is_scored):
    path = write(
        tmp_path / "a.jsonl", json_lines({"prompt": f"Q{n}", "completion": f"A{n}"} for n in range(40))
    )
    train = prepare_corpus(DataConfig([path], mask_prompt=mask_prompt), BYTES, 64).train
    ids, scored = train.read(0, len(train))
    assert ord("A") in ids[scored] and (ord("Q") in ids[scored]) == prompt_is_scored


@pytest.mark.parametrize("messages", [[{"role": "assistant", "content": "a" * 1_000_001}], CHAT * 201])
def test_a_chat_past_the_limits_is_refused(tmp_path, messages):
    with pytest.raises(UserError, match="line 1: a chat may have 1,000,000 bytes and 1,000 messages"):
        load_stream(write(tmp_path / "a.jsonl", json_lines([messages])), BYTES)
