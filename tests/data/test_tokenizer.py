import json
import random
import re

import numpy as np
import pytest
import sentencepiece
import tokenizers

from mlx_triple.data.chat import Chat, to_chat
from mlx_triple.data.corpus import load_stream
from mlx_triple.data.tokenizer import Tokenizer, load_tokenizer
from mlx_triple.data.vocabulary import byte_definition
from mlx_triple.errors import UserError
from tests.data.chats import TOOL_USE
from tests.data.support import AWKWARD, BOS, BYTES, CHAT, EOS, PAD, ids_of, prose, write


def load_with_mlx_lm(folder):
    from mlx_lm.tokenizer_utils import load

    return load(folder)


def specials(tokenizer):
    return {tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id}


def test_bytes_are_their_own_ids():
    assert (BYTES.vocab_size, BYTES.pad_id, BYTES.bos_id, BYTES.eos_id) == (259, PAD, BOS, EOS)
    assert BYTES.encode(AWKWARD) == list(AWKWARD.encode())
    assert [BYTES.token_bytes(token) for token in range(259)] == [bytes([b]) for b in range(256)] + [b""] * 3
    assert BYTES.encode_prompt("\udcff") == [BOS, 0xFF]
    assert BYTES.decode([BOS, 0xFF, 97]) == "\ufffda"


@pytest.mark.parametrize("name", ["byte", "bpe", "unigram", "llama"])
def test_lossless_on_any_text(tokenizer_specs, name):
    tokenizer, draw = load_tokenizer(tokenizer_specs[name]), random.Random(0)
    alphabet = [*AWKWARD, "\r", "\u2585", "\ufeff", "\ufffd", "\U0010ffff", "<s>", "<0x0A>"]
    for text in ["", AWKWARD] + ["".join(draw.choices(alphabet, k=30)) for _ in range(100)]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", ["bpe", "unigram", "llama", "stock"])
def test_ids_are_those_of_sentencepiece(tokenizer_specs, name):
    ours, theirs = load_tokenizer(tokenizer_specs[name]), sentencepiece.SentencePieceProcessor()
    theirs.load(str(tokenizer_specs[name]))
    for text in ["", " ", "  the  state ", "ﬁ\tgate <s>", *(prose(20, seed) for seed in range(50))]:
        assert ours.encode(text) == theirs.encode(text)


def test_a_special_tokens_spelling_stays_text(tokenizer, kind):
    assert not specials(tokenizer) & set(tokenizer.encode(AWKWARD))
    plain = tokenizer.encode_chat([{"role": "user", "content": "a"}])
    spelled = tokenizer.encode_chat([{"role": "user", "content": AWKWARD}])
    assert [t for t in spelled if t in specials(tokenizer)] == [t for t in plain if t in specials(tokenizer)]
    if kind != "stock":
        assert AWKWARD in tokenizer.decode(spelled)


def test_mlx_lm_reads_a_plain_run_with_the_same_ids(tokenizer, kind, tmp_path):
    tokenizer.with_chat(False).save(tmp_path)
    theirs, again = load_with_mlx_lm(tmp_path), load_tokenizer(tmp_path)
    assert not theirs.has_chat_template and not again.chat
    assert theirs.eos_token_ids == {tokenizer.eos_id}
    assert len(theirs) == tokenizer.vocab_size
    assert again.fingerprint == tokenizer.fingerprint
    for text in (AWKWARD, prose(200), ""):
        assert theirs.encode(text) == tokenizer.encode_prompt(text) == again.encode_prompt(text)

    streamed, ids = theirs.detokenizer, tokenizer.encode(" the state 模型" + "\x00" * (kind != "stock"))
    for token in ids:
        streamed.add_token(token)
    streamed.finalize()
    assert streamed.text == theirs.decode(ids) == b"".join(map(tokenizer.token_bytes, ids)).decode()


def test_mlx_lm_reads_a_chat_run_with_the_same_ids(tokenizer, tmp_path):
    tokenizer.with_chat(True).save(tmp_path / "run")
    theirs = load_with_mlx_lm(tmp_path / "run")
    assert theirs.apply_chat_template(CHAT[:4], add_generation_prompt=True) == tokenizer.encode_chat(CHAT[:4])
    tools = to_chat(TOOL_USE)
    assert theirs.apply_chat_template(
        tools.messages, tools=tools.tools, add_generation_prompt=True
    ) == tokenizer.encode_chat(tools)
    theirs.save_pretrained(tmp_path / "converted")  # as mlx_lm.convert does
    assert load_tokenizer(tmp_path / "converted").encode_prompt("Hi") == tokenizer.encode_chat(
        [{"role": "user", "content": "Hi"}]
    )


def test_a_prompt_begins_as_the_training_chats_did(tokenizer, kind):
    [(ids, scored)] = tokenizer.encode_chats([Chat(CHAT[1:3])], mask_prompt=True)
    prompt = tokenizer.with_chat(True).encode_prompt(CHAT[1]["content"])
    assert ids[: len(prompt)].tolist() == prompt
    if kind != "stock":  # its normalizer drops the newline that ends the prompt
        assert scored.argmax() == len(prompt)


def test_masking_scores_each_reply_and_its_end(tokenizer, kind):
    [(ids, scored)] = tokenizer.encode_chats([Chat(CHAT)], mask_prompt=True)
    assert np.count_nonzero(ids[scored] == tokenizer.eos_id) == 2
    assert ids[scored][-1] == tokenizer.eos_id
    if kind != "stock":
        assert tokenizer.decode(ids[scored]) == "Four.It is 四, four."
    [(same, everything)] = tokenizer.encode_chats([Chat(CHAT)], mask_prompt=False)
    assert same.tolist() == ids.tolist() and everything.all()


def test_masking_with_a_template_that_writes_the_last_turn_differently():
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if loop.last %}(last){% endif %}"
        "{% generation %}{{ m.content | trim }}{% endgeneration %}|{% endfor %}"
    )
    tokenizer = Tokenizer(byte_definition(), {"chat_template": template})
    [(ids, scored)] = tokenizer.encode_chats([Chat(CHAT)], mask_prompt=True)
    assert ids[scored].tolist() == [*"Four.|It is 四, four.|".encode(), EOS]


def test_a_failing_template_names_the_row():
    tokenizer = Tokenizer(byte_definition(), {"chat_template": "{{ raise_exception('no system turns') }}"})
    with pytest.raises(UserError, match=r"line 3.*no system turns"):
        tokenizer.encode_chats([Chat(CHAT, origin="chats.jsonl, line 3")], mask_prompt=False)


def test_byte_counts_are_true_or_absent_for_every_tokenizer(tokenizer, kind, tmp_path):
    text = prose(500) + AWKWARD
    stream = load_stream(write(tmp_path / "a.txt", text), tokenizer)
    if kind == "stock":  # it drops line breaks, and has no spelling for some characters
        assert stream.byte_lengths is None
    else:
        assert stream.byte_lengths[ids_of(stream)].sum() == pytest.approx(len(text.encode()))


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("a雨ab", "25.0% of the tokens are unknown"),
        ("abAB", "0.0% of the tokens .* about 50.0% of the bytes"),
    ],
)
def test_a_tokenizer_that_cannot_spell_the_text_gives_no_bits_per_byte(tmp_path, caplog, text, notice):
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({"?": 0, "a": 1, "b": 2}, [], unk_token="?"))
    engine.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer, path = Tokenizer(json.loads(engine.to_str()), {}), write(tmp_path / "a.txt", text * 5000)
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        assert load_stream(path, tokenizer).byte_lengths is None
        assert re.search(notice, caplog.text)
    assert load_stream(write(tmp_path / "b.txt", "abba"), tokenizer).byte_lengths is not None


def test_a_template_outlives_pretraining_unseen_by_mlx_lm(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    Tokenizer(byte_definition(), {"chat_template": template}).with_chat(False).save(tmp_path / "run")
    theirs = load_with_mlx_lm(tmp_path / "run")
    assert not theirs.has_chat_template
    theirs.save_pretrained(tmp_path / "converted")
    for folder in ("run", "converted"):
        again = load_tokenizer(tmp_path / folder)
        assert again.encode_prompt("a") == [BOS, 97]
        assert again.with_chat(True).encode_prompt("a") == [*b"[user] a", EOS]


def test_a_run_that_lost_its_tokenizers_settings_is_refused(tmp_path):
    BYTES.with_chat(True).save(tmp_path)
    write(tmp_path / "config.json", "{}")
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(UserError, match=r"tokenizer_config\.json is missing"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.model", "IQ== 0\nIg== 1\n"),
        ("vocab.json", '{"a": 0, "model": 1}'),
        ("vocab.txt", "[PAD]\na\n"),
    ],
)
def test_another_tokenizer_format_is_not_called_damaged(tmp_path, name, content):
    with pytest.raises(UserError, match="in no tokenizer format that can be read"):
        load_tokenizer(write(tmp_path / name, content))


def test_a_tokenizer_that_cuts_pads_and_has_no_end_token(tmp_path):
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    engine.enable_truncation(2)
    engine.enable_padding(length=9)
    engine.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("a b a b") == [1, 2, 1, 2]
    assert (tokenizer.vocab_size, specials(tokenizer)) == (4, {3})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{", "damaged"),
        ("tokenizer.json", json.dumps({"model": 1}), "damaged"),
        ("tokenizer.model", "", "damaged"),
        ("tokenizer.model", "not a model", "damaged"),
        ("other.txt", "", "holds no tokenizer.json"),
    ],
)
def test_a_folder_that_is_no_tokenizer(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("spec", ["bytes", "runs/typo", "missing/x.model", ""])
def test_a_mistyped_tokenizer_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, spec):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mlx_triple.data.downloads.hub_tokenizer", None)
    with pytest.raises(UserError, match=r"no tokenizer"):
        load_tokenizer(spec)


def test_train_command(cli, tmp_path):
    text, out = write(tmp_path / "données 1.txt", prose(2000)), tmp_path / "mon tokenizer"
    result = cli("tokenizer", "train", "--data", text, "--out", out, "--vocab-size", 340, "--json").json
    assert result["vocab_size"] == load_tokenizer(out).vocab_size == 340
    assert result["bytes_per_token"] > 2
    assert load_tokenizer(out / "tokenizer.model").fingerprint == load_tokenizer(out).fingerprint
    assert "already exists" in cli("tokenizer", "train", "--data", text, "--out", out).err
    assert "above 260" in cli("tokenizer", "train", "--out", tmp_path / "b", "--vocab-size", 100).err
    empty = write(tmp_path / "empty.txt", "\n")
    assert "empty.txt is empty" in cli("tokenizer", "train", "--data", empty, "--out", tmp_path / "b").err


def test_training_with_more_characters_than_pieces(cli, tmp_path):
    text = "".join(chr(0x4E00 + n) for n in range(2000))
    data = write(tmp_path / "a.txt", text)
    assert cli("tokenizer", "train", "--data", data, "--out", tmp_path / "t", "--vocab-size", 300).code == 0
    tokenizer = load_tokenizer(tmp_path / "t")
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_training_samples_all_of_a_large_corpus(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_triple.data.tokenizer_training.SAMPLE_CHARACTERS", 20_000)
    data = write(tmp_path / "a.txt", "early " * 20_000 + "late " * 20_000)
    result = cli("tokenizer", "train", "--data", data, "--out", tmp_path / "t", "--json")
    assert result.json["sample_bytes"] <= 20_000 and "too short for 4,096" in result.err
    assert len(load_tokenizer(tmp_path / "t").encode(" early late")) == 2
