import pytest

from mlx_triple.measuring.recall import RecallConfig, RecallSource

SMALL = ("--seq-len", 32, "--eval-samples", 256)


def test_triple_recalls_on_each_seed_and_past_its_trained_length(cli):
    results = cli("recall", *SMALL, "--seeds", "1,2", "--iters", 25, "--eval-seq-len", 96, "--json").json
    assert [(row["seed"], row["eval_seq_len"]) for row in results] == [(1, 96), (2, 96)]
    assert min(row["accuracy"] for row in results) >= 0.995


def test_ruler_forms_are_labelled(cli):
    result = cli("recall", *SMALL, "--task", "needle", "--iters", 1)
    assert "not comparable with RULER" in result.err
    assert "mean" in result.out


def test_the_curriculum_rises_to_the_full_length():
    source = RecallSource(RecallConfig(curriculum_steps=150, batch_size=1), seed=0)
    lengths = [source.step(index).batches[0].inputs.shape[1] for index in range(160)]
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[75], lengths[150]) == (32, 80, 128)
    assert len(set(lengths)) == 13


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--task", "niah"), "unknown task 'niah'"),
        (("--pairs", 9), "1 to 8 pairs"),
        (("--task", "mqar", "--seq-len", 64, "--pairs", 64), "length of 256"),
        (("--arch", "gated-hybrid", "--eval-seq-len", 256), "position table"),
        (("--arch", "transformer", "--gate-bias", -2), "no retrieval gate"),
        (("--seeds", "7;19"), "--seeds takes whole numbers"),
        (("--seeds", 2**64), "a seed must be"),
        (("--task", "mqar", "--curriculum-steps", 10), "raise --curriculum-start"),
        (("--task", "mqar", "--eval-seq-len", 128), "lower --eval-pairs"),
        (("--task", "needle", "--pairs", 4), "multikey-needle"),
        (("--curriculum-start", 64), "needs --curriculum-steps"),
        (("--eval-seq-len", 10**10), "GB"),
        (("--iters", 0), "iters must be above 0"),
    ],
)
def test_mistakes_are_named(cli, flags, message):
    result = cli("recall", *flags)
    assert result.code == 1
    assert message in result.err
