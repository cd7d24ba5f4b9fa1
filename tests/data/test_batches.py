import logging
import random
from dataclasses import replace

import numpy as np
import pytest

from mlx_triple.data.batches import WindowSource, eval_batches
from mlx_triple.data.config import DataConfig
from mlx_triple.data.corpus import prepare_corpus
from mlx_triple.data.holdout.format1 import first_split
from mlx_triple.data.stream import TokenStream
from mlx_triple.errors import UserError
from tests.data.support import (
    BOS,
    BYTES,
    CHAT,
    EOS,
    PAD,
    documents_of,
    ids_of,
    json_lines,
    letters,
    prose,
    write,
)


def counting(length):
    """A stream in which a token is its position plus one, so that padding (0) stands out."""
    return TokenStream.from_tokens(np.arange(1, length + 1))


def hold_out(stream, bounds, fraction):
    return (replace(stream, spans=spans) for spans in first_split(bounds, fraction, True, False))


def scored_targets(batches):
    return np.concatenate([batch.targets[batch.weights > 0] for batch in batches]).tolist()


def epoch(source, number=0):
    """The batches of an epoch, for a batch size of one."""
    return [source.step(number * source.windows + index).batches[0] for index in range(source.windows)]


def corpus_of(tmp_path, content, name="a.txt", seq_len=16, **options):
    return prepare_corpus(DataConfig([write(tmp_path / name, content)], **options), BYTES, seq_len)


@pytest.mark.parametrize("length", [2, 15, 16, 17, 18, 32, 33, 500])
def test_an_epoch_and_an_evaluation_score_every_target_once(length):
    stream, targets = counting(length), list(range(2, length + 1))
    source = WindowSource(stream, 1, 16, seed=length)
    passes = [epoch(source, number) for number in range(4)] + [list(eval_batches(stream, 3, 16))]
    for batches in passes:
        assert sorted(scored_targets(batches)) == targets
        for batch in batches:
            assert ((batch.targets - batch.inputs)[batch.weights > 0] == 1).all()
    assert scored_targets(passes[-1]) == targets
    assert {batch.inputs.shape for batch in passes[-1]} == {(3, 16)}


def test_epochs_and_seeds_differ_in_order_and_phase():
    runs = [epoch(WindowSource(counting(6400), 1, 32, seed), n) for seed in (0, 1) for n in (0, 1, 2)]
    starts = np.array([[batch.inputs[0, 0] - 1 for batch in run] for run in runs])
    assert len(set(starts[:, 0] % 32)) > 3
    correlations = np.corrcoef([np.arange(200), *starts]) - np.eye(7)
    assert np.abs(correlations).max() < 0.25


def test_a_step_depends_only_on_its_index_and_its_number_of_rows():
    whole, halves = WindowSource(counting(99), 4, 8, 3), WindowSource(counting(99), 2, 8, 3, accumulation=2)
    steps = [whole.step(index) for index in range(12)]
    for index in random.Random(0).sample(range(12), 12):
        step = halves.step(index)
        assert step.total_weight == steps[index].total_weight == steps[index].batches[0].weights.sum()
        for field in range(3):
            joined = np.concatenate([batch[field] for batch in step.batches])
            np.testing.assert_array_equal(joined, steps[index].batches[0][field])


def test_a_limited_evaluation_is_spread_over_the_stream():
    batches = list(eval_batches(counting(10_001), 2, 10, limit=2))
    assert [batch.inputs[:, 0].tolist() for batch in batches] == [[1, 2501], [5001, 7501]]


@pytest.mark.parametrize("seed", range(20))
def test_no_training_window_touches_the_hold_out(seed):
    draw = random.Random(seed)
    length, fraction = draw.choice([16, 40, 700, 9000]), draw.choice([0.01, 0.05, 0.5])
    cuts = sorted(draw.sample(range(2, length - 1, 2), min(draw.choice([0, 3, 300]), length // 4)))
    train, val = hold_out(counting(length), np.array([0, *cuts, length]), fraction)
    held = set(np.concatenate(val.segments()))
    assert held and len(train) + len(val) == length
    source, seen = WindowSource(train, 1, draw.choice([7, 64]), seed), set()
    for batch in epoch(source) + epoch(source, 1):
        seen |= {*batch.inputs[0], *batch.targets[0]}
        assert ((batch.targets - batch.inputs)[batch.weights > 0] == 1).all()  # no target follows a gap
    assert seen - {0} == set(range(1, length + 1)) - held
    assert set(scored_targets(eval_batches(val, 4, 16))) <= held


@pytest.mark.parametrize("documents", [1, 9, 1000])
def test_format_1_spreads_its_hold_out_over_the_corpus(documents):
    _, val = hold_out(counting(900_000), np.arange(documents + 1) * (900_000 // documents), 0.05)
    counts, _ = np.histogram(np.concatenate(val.segments()), bins=4, range=(0, 900_001))
    assert counts.sum() == pytest.approx(45_000, rel=0.01)
    assert counts.min() > 0.15 * counts.sum()


@pytest.mark.parametrize("pack", [True, False])
def test_format_1_holds_out_every_twentieth_row(tmp_path, pack):
    texts = [f"row {number:03}" for number in range(1, 101)]
    corpus = corpus_of(
        tmp_path, json_lines({"text": text} for text in texts), "a.jsonl", pack=pack, version=1
    )
    assert documents_of(corpus.val) == texts[19::20]
    assert documents_of(corpus.train) == [text for text in texts if text not in texts[19::20]]


def test_rows_of_300_lengths_are_cut_or_padded_to_one_shape(tmp_path):
    rows = json_lines({"text": "x" * length} for length in range(1, 301))
    corpus = corpus_of(tmp_path, rows, "a.jsonl", seq_len=96, pack=False, version=1)
    lengths = []
    for batch in epoch(WindowSource(corpus.train, 1, 96)) + list(eval_batches(corpus.val, 1, 96)):
        length = np.count_nonzero(batch.targets == ord("x"))
        row = [BOS, *b"x" * length, EOS, *[PAD] * 96][:97]
        assert (batch.inputs.tolist(), batch.targets.tolist()) == ([row[:-1]], [row[1:]])
        assert batch.weights.tolist() == [[float(token != PAD) for token in row[1:]]]
        lengths.append(length)
    assert sorted(lengths) == [min(length, 96) for length in range(1, 301)]


@pytest.mark.parametrize("length", [14, 30, 31, 32, 33])
def test_a_text_about_as_long_as_the_context_trains(tmp_path, length):
    corpus = corpus_of(tmp_path, letters(length), seq_len=32)
    step = WindowSource(corpus.train, 4, 32).step(0)
    [batch] = eval_batches(corpus.val, 4, 32)
    assert step.batches[0].inputs.shape == batch.inputs.shape == (4, 32)
    assert (step.total_weight, batch.weights.sum()) == (4 * (length - 4), 3)


def test_data_that_cannot_be_divided_or_scored(tmp_path):
    chats = json_lines([{"messages": CHAT}] * 3)
    with pytest.raises(UserError, match=r"only 4 tokens long.*--val-data"):
        corpus_of(tmp_path, "hi")
    with pytest.raises(UserError, match="single document"):
        corpus_of(tmp_path, prose(50), pack=False)
    with pytest.raises(UserError, match="--mask-prompt needs 'messages'"):
        corpus_of(tmp_path, prose(50), mask_prompt=True)
    with pytest.raises(UserError, match="no reply begins within --seq-len 16"):
        corpus_of(tmp_path, chats, "a.jsonl", mask_prompt=True, pack=False)
    with pytest.raises(UserError, match="1 chats have no reply to score"):
        corpus_of(tmp_path, json_lines([{"messages": CHAT[:2]}]), "a.jsonl", mask_prompt=True)


def test_a_row_knows_where_it_begins():
    for batch in epoch(WindowSource(counting(1000), 1, 16), 1):
        assert batch.starts.tolist() == [batch.inputs[0, 0] - 1 if batch.inputs[0, 0] else 1000]
    rows = replace(counting(20), spans=np.array([[0, 9], [9, 20]]), pack=False)
    assert WindowSource(rows, 2, 16).step(0).batches[0].starts is None


def test_the_head_of_a_stream():
    stream = replace(counting(20), spans=np.array([[0, 5], [10, 15]]))
    for count in (0, 3, 5, 6, 10, 99):
        assert ids_of(stream.head(count)) == ids_of(stream)[:count]


def conversations(lengths):
    """Each reply names its row."""
    return json_lines(
        {"prompt": letters(length, number), "completion": f"No. {number}"}
        for number, length in enumerate(lengths)
    )


def rows_of(batches):
    """The text of each row that scores anything, up to its last target, and the scored part of it."""
    for batch in batches:
        for inputs, targets, weights in zip(*batch[:3], strict=True):
            if weights.any():
                assert inputs[0] == BOS
                yield (
                    BYTES.decode(targets[: weights.nonzero()[0][-1] + 1]),
                    BYTES.decode(targets[weights > 0]),
                )


def test_every_reply_is_trained_and_validated_after_its_whole_conversation(tmp_path):
    lengths = np.random.default_rng(0).lognormal(5, 1, 200).astype(int).tolist()
    config = DataConfig([write(tmp_path / "a.jsonl", conversations(lengths))])
    corpus = prepare_corpus(config, BYTES, 64, longest_chat=8192)
    assert corpus.tokenizer.chat and 0 < corpus.seq_len - max(lengths) < 64
    source = WindowSource(corpus.train, 5, corpus.seq_len, seed=1, accumulation=2)
    steps = [source.step(index) for index in range(19)]
    assert source.steps_per_epoch == 19
    batches = [batch for step in steps for batch in step.batches]
    assert sum(step.total_weight for step in steps) == sum(batch.weights.sum() for batch in batches)
    assert len({batch.inputs.shape for batch in batches}) <= 4
    assert sum(batch.inputs.size for batch in batches) < 2.2 * len(corpus.train)
    expected = [
        (f"user:\n{letters(n, row)}\nassistant:\nNo. {row}", f"No. {row}") for row, n in enumerate(lengths)
    ]
    assert sorted(rows_of([*batches, *eval_batches(corpus.val, 5, corpus.seq_len)])) == sorted(expected)
    again = WindowSource(corpus.train, 10, corpus.seq_len, seed=1).step(7)
    assert list(rows_of(again.batches)) == list(rows_of(steps[7].batches))


def test_chats_that_are_cut_before_their_reply_are_counted_and_left_out(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    corpus = corpus_of(tmp_path, conversations([500] * 30 + [5] * 9 + [44]), "a.jsonl", seq_len=64)
    assert (
        "31 of the 40 chats in the training data are cut off at 64 tokens, 30 of them before" in caplog.text
    )
    assert (len(corpus.train.spans), len(corpus.val.spans)) == (9, 1)
    assert all(WindowSource(corpus.train, 1, 64).step(index).total_weight for index in range(9))


@pytest.mark.parametrize(("long", "pack", "length"), [(5, True, 64), (6, True, 544), (6, False, 64)])
def test_a_length_gives_way_only_if_most_chats_cannot_use_it(tmp_path, long, pack, length):
    config = DataConfig([write(tmp_path / "a.jsonl", conversations([500] * long + [5] * 5))], pack=pack)
    assert prepare_corpus(config, BYTES, 64, longest_chat=8192, asked=True).seq_len == length


def test_a_step_with_nothing_to_score_has_no_weight():
    prompts = TokenStream.from_tokens(~np.arange(40))
    assert WindowSource(prompts, 2, 8).step(0).total_weight == 0
    assert WindowSource(prompts, 2, 8, empty_weight=1.0).step(0).total_weight == 1


def test_a_long_text_among_chats_is_trained_on_whole(tmp_path):
    text = letters(3000, 99).upper()
    content = conversations([20] * 40) + json_lines([{"text": text}])
    corpus = prepare_corpus(DataConfig([write(tmp_path / "a.jsonl", content)]), BYTES, 8, longest_chat=999)
    assert corpus.seq_len == 64
    targets = scored_targets([*epoch(WindowSource(corpus.train, 1, 64)), *eval_batches(corpus.val, 4, 64)])
    capitals = [token for token in targets if chr(token).isupper() and token < 256]
    assert len(capitals) == 40 + len(text) - 2  # nothing precedes the held-out stretch, or what follows it


def test_format_1_packs_its_chats(tmp_path):
    corpus = corpus_of(tmp_path, json_lines([{"messages": CHAT}] * 3), "a.jsonl", mask_prompt=True, version=1)
    replies = [*b"Four.", EOS, *"It is 四, four.".encode(), EOS]
    assert corpus.train.pack and scored_targets(eval_batches(corpus.val, 2, 16)) == replies
    assert sorted(scored_targets(epoch(WindowSource(corpus.train, 1, 16)))) == sorted(replies * 2)


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(tmp_path):
    files = [write(tmp_path / f"{name}.txt", name) for name in ("one", "two")]
    corpus = prepare_corpus(DataConfig([tmp_path], [files[1]]), BYTES, 4)
    assert (documents_of(corpus.train), documents_of(corpus.val)) == (["one"], ["two"])


def test_the_built_in_text_needs_no_file():
    corpus = prepare_corpus(DataConfig(), BYTES, 128)
    assert list(corpus.fingerprints) == ["the built-in text"]
    assert len(corpus.train) > 200_000 and "statement" in documents_of(corpus.train)[0]
