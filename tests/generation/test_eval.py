import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_triple
from mlx_triple import UserError, evaluation, evaluation_text
from mlx_triple.data.stream import TokenStream
from mlx_triple.evaluation import evaluate
from mlx_triple.evaluation_text import evaluate_text
from mlx_triple.support import plots
from mlx_triple.training.batch import Batch
from tests.generation.support import TABLE, TEXT

TOKENS = np.array([257, *TEXT[:150].encode(), 258], np.int32)


def replay(model, tokens, window):
    """Each target's loss and hit, from whole uncached windows, in float64."""
    inputs, targets = tokens[:-1], tokens[1:]
    windows = [model(mx.array(inputs[None, at : at + window]))[0] for at in range(0, len(inputs), window)]
    logits = np.array(mx.concatenate(windows), np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(targets)), targets]
    return losses, logits.argmax(axis=1) == targets


def test_weights_positions_and_sliced_logits(run_of, monkeypatch):
    model, _ = mlx_triple.load(run_of("transformer"))
    losses, _ = replay(model, TOKENS, TABLE)
    positions = np.array([[140, 3, 77, 9]])
    likeliest = model(mx.array(TOKENS[None]))[0, 9].argmax().item()
    targets = np.array([[*TOKENS[[141, 4, 78]], likeliest]], np.int32)
    batch = Batch(TOKENS[None], targets, np.array([[2, 1, 0.5, 0]], np.float32), positions)
    monkeypatch.setattr(evaluation, "MAX_LOGITS", 2 * 259)
    model.train()
    metrics = evaluate(model, [batch], np.full(259, 2))
    loss = losses[[140, 3, 77]] @ [2, 1, 0.5] / 3.5
    assert metrics == pytest.approx((loss, loss / math.log(2) / 2, math.exp(loss), 0, 3), rel=1e-4)
    assert model.training
    assert evaluate(model, [batch._replace(weights=np.array([[0, 0, 3, 1]]))]).accuracy == 0.25
    with pytest.raises(UserError, match="nothing to score"):
        evaluate(model, [batch._replace(weights=np.zeros((1, 4)))])


@pytest.mark.parametrize("arch", ["triple", "transformer", "transformer-modern"])
@pytest.mark.parametrize("seq_len", [None, 7, 50, TABLE])
def test_windows_and_streams_match_a_replay_however_they_are_cut(run_of, monkeypatch, arch, seq_len):
    monkeypatch.setattr(evaluation_text, "PASS_TOKENS", 32)
    monkeypatch.setattr(evaluation_text, "ATTENTION_PIECE", 32)
    model, _ = mlx_triple.load(run_of(arch))
    window = seq_len or len(TOKENS)
    losses, hits = replay(model, TOKENS, window)
    metrics, by_position, by_offset = evaluate_text(model, TokenStream.from_tokens(TOKENS), seq_len)
    assert (metrics.tokens, metrics.accuracy) == (len(losses), hits.mean())
    assert metrics.loss == pytest.approx(losses.mean(), rel=1e-4)
    offsets = np.arange(len(losses))
    for points, positions in ((by_position, offsets % window + 1), (by_offset, offsets + 1)):
        assert sum(point.tokens for point in points) == len(losses)
        for first, last, loss, _ in points:
            assert loss == pytest.approx(losses[(first <= positions) & (positions <= last)].mean(), rel=1e-4)


@pytest.mark.parametrize("tokenizer", ["byte", "sentencepiece"])
def test_the_command_scores_a_whole_file_in_true_bytes(cli, run_of, tmp_path, tokenizer):
    text, run = TEXT[:300] + "字é", run_of("triple", tokenizer)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    model, coder = mlx_triple.load(run)
    tokens = np.array([coder.bos_id, *coder.encode(text), coder.eos_id])
    for flags, window in (([], 32), (["--seq-len", 100], 100), (["--stream"], len(tokens))):
        result = cli("eval", run, "--data", tmp_path / "a.txt", *flags, "--json").json
        losses, _ = replay(model, tokens, window)
        assert result["tokens"] == len(losses)
        assert result["bits_per_byte"] == pytest.approx(
            losses.sum() / math.log(2) / len(text.encode()), rel=1e-4
        )


def test_a_stream_is_plotted_beside_windows(cli, run_of, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT[:300])
    drawn, draw = {}, plots.line_plot
    monkeypatch.setattr(
        plots, "line_plot", lambda to, lines, **more: drawn.update(lines) or draw(to, lines, **more)
    )
    result = cli("eval", run_of(), "--data", tmp_path / "a.txt", "--stream", "--plot", tmp_path / "loss.png")
    assert "bits per byte" in result.out and (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    (xs, carried), (same_xs, reset) = drawn["one stream"], drawn["windows of 32"]
    assert xs == same_xs and carried[0] == pytest.approx(reset[0], rel=1e-4) and carried[-1] != reset[-1]


@pytest.mark.parametrize(
    ("arch", "flags", "cause"),
    [
        ("transformer", ["--stream"], "position table"),
        ("transformer", ["--seq-len", TABLE + 1], "position table"),
        ("transformer-modern", ["--stream", "--data", "LONG"], "limit of 65,536"),
        ("triple", ["--stream", "--seq-len", 8], "--seq-len"),
        ("triple", ["--plot", "loss.txt"], ".png"),
        ("triple", ["--data", "missing.txt"], "missing.txt"),
    ],
)
def test_mistakes_are_named(cli, run_of, text_file, tmp_path, monkeypatch, arch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "LONG").write_text(TEXT * 2)
    result = cli("eval", run_of(arch), "--data", text_file, *flags)
    assert (result.code, result.out) == (1, "") and cause in result.err


@pytest.mark.parametrize(
    ("arch", "lookup", "seq_len", "length"),
    [
        ("transformer-modern", True, 8, 61),
        ("transformer-modern", False, 5, 23),
        ("transformer-modern", True, 8, 3),
        ("transformer-modern", False, 1, 9),
        ("gated-hybrid", False, 8, 21),
    ],
)
def test_with_context_each_token_gets_half_a_window_and_the_lookup_the_stream(
    monkeypatch, arch, lookup, seq_len, length
):
    monkeypatch.setattr(evaluation_text, "PASS_TOKENS", 16)
    mx.random.seed(0)
    model = mlx_triple.build_model(arch, d_model=16, layers=1, vocab_size=5, phrase_lookup=lookup)
    ids = np.random.default_rng(0).integers(0, 5, length)
    tokens, stride = mx.array(ids[None, :-1]), seq_len - seq_len // 2
    starts = [next(s for s in range(0, length, stride) if t < s + seq_len) for t in range(length - 1)]
    hidden = mx.stack([model.hidden(tokens[:, s : t + 1])[:, -1] for t, s in enumerate(starts)], axis=1)
    logits = model.phrases(tokens, hidden, model.head(hidden)) if lookup else model.head(hidden)
    expected = nn.losses.cross_entropy(logits, mx.array(ids[None, 1:]), reduction="mean").item()
    found = evaluation_text.evaluate_with_context(model, TokenStream.from_tokens(ids), seq_len)
    assert (found.loss, found.tokens) == (pytest.approx(expected, rel=1e-5), length - 1)
