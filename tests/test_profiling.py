import mlx.core as mx
import pytest

from mlx_triple import ARCHITECTURES, SIZES, UserError, ops, profiling
from mlx_triple.models import memory
from mlx_triple.models.config import make_config
from mlx_triple.models.cost import match_parameters, parameters_of
from mlx_triple.models.triple import LanguageModel
from mlx_triple.profiling import DECODE_STEPS, Workload
from mlx_triple.support import timing
from mlx_triple.training.loop import Trainer

SHAPE = {"d_model": 16, "layers": 1, "heads": 2, "state_dim": 4}
FLAGS = ["--d-model", 16, "--layers", 1, "--heads", 2, "--state-dim", 4, "--repeats", 1]


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(timing.gc, "collect", lambda: 0)
    monkeypatch.setattr(profiling.decoding, "EAGER_STEPS", 0)
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.mark.parametrize("mode", profiling.MODES)
def test_a_row_for_each_model_and_length_even_past_the_default_position_table(cli, mode):
    archs = ["--arch", "transformer", "--arch", "triple"]
    rows = cli("profile", *archs, "--seq-lens", "8,150", "--mode", mode, *FLAGS, "--json").json
    expected = [(arch, length, mode) for length in (8, 150) for arch in ("transformer", "triple")]
    assert [(row["arch"], row["seq_len"], row["mode"]) for row in rows] == expected
    assert all(row["peak_memory_bytes"] >= 4 * row["parameters"] for row in rows)
    assert {row["backend"] for row in rows} == {ops.backend()}
    assert rows[2]["ratio"] == 1
    assert rows[3]["ratio"] == pytest.approx(rows[3]["tokens_per_second"] / rows[2]["tokens_per_second"])
    if mode == "decode":
        assert rows[1]["cache_bytes"] == rows[3]["cache_bytes"] > 0


def test_the_table_and_the_plot(cli, tmp_path):
    result = cli("profile", "--seq-lens", "8,16", "--dtype", "bfloat16", "--plot", tmp_path / "a.png", *FLAGS)
    assert result.code == 0, result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["model", *profiling.DEFAULT_ARCHS * 2]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_train_mode_takes_real_steps(monkeypatch):
    steps = []
    run = Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda *args: (steps.append(step) for step in run(*args)))
    list(profiling.profile(["triple-latent"], [8], ["train"], batch_size=3, repeats=2, **SHAPE))
    assert [(step.step, step.tokens) for step in steps] == [(1, 24), (2, 24), (3, 24)]


def test_decoding_is_prefilled_in_chunks_and_every_sample_starts_from_that_context(monkeypatch):
    calls = []
    hidden = LanguageModel.hidden

    def spy(model, tokens, cache):
        calls.append((cache[-1].offset, tokens.shape[1]))
        return hidden(model, tokens, cache)

    monkeypatch.setattr(LanguageModel, "hidden", spy)
    monkeypatch.setattr(profiling, "PREFILL_CHUNK", 100)
    list(profiling.profile(["transformer"], [130], ["decode"], repeats=2, **SHAPE))
    assert calls == [(0, 100), (100, 30)] + [(130 + step, 1) for step in range(DECODE_STEPS)] * 3


def test_decoding_is_sampled_only_once_its_step_is_compiled(monkeypatch):
    compiled = []
    monkeypatch.setattr(profiling.decoding, "EAGER_STEPS", 2 * DECODE_STEPS)
    monkeypatch.setattr(profiling.decoding, "_count_step", lambda *_: 0)
    call = profiling.decoding.Step.__call__

    def spy(step, *arguments):
        logits = call(step, *arguments)
        compiled.append(step.compiled)
        return logits

    monkeypatch.setattr(profiling.decoding.Step, "__call__", spy)
    list(profiling.profile(["triple"], [8], ["decode"], repeats=1, **SHAPE))
    assert compiled == [False] * 2 * DECODE_STEPS + [True] * 2 * DECODE_STEPS


@pytest.mark.parametrize("mode", ["forward", "train"])  # a decode peak leaves out the prefill
@pytest.mark.parametrize("arch", profiling.DEFAULT_ARCHS)
def test_the_memory_estimate_is_below_the_real_peak_and_not_far_below(arch, mode):
    entry = make_config(arch, d_model=32, layers=2), Workload(mode, 200, 2)
    # MLX counts the whole process, so a peak reads low if earlier tests' arrays are freed meanwhile.
    peak = max(profiling.compare([entry], 1)[0].peak_memory_bytes for _ in range(3))
    assert 0.1 < max(memory.estimate(*entry)) / peak < 1


@pytest.mark.parametrize("size", SIZES[:2])
def test_every_architecture_can_be_given_the_parameters_of_triple(size):
    configs = match_parameters([make_config(arch, size) for arch in reversed(ARCHITECTURES)])
    counts = [parameters_of(config) for config in configs]
    assert configs[-1] == make_config("triple", size)
    assert counts == pytest.approx([counts[-1]] * len(counts), rel=0.02)


@pytest.fixture
def planned(monkeypatch):
    """What `profile` would measure on a Mac of 8 GB, which recommends two thirds of them."""
    info = {"memory_size": 8 << 30, "max_recommended_working_set_size": (16 << 30) // 3}
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    monkeypatch.setattr(mx, "device_info", lambda: info)
    monkeypatch.setattr(mx.cuda, "is_available", lambda: False)
    monkeypatch.setattr(profiling, "compare", lambda entries, repeats: entries)
    return lambda **options: list(profiling.profile(modes=["train"], **options))


def test_the_defaults_fit_a_small_mac_and_its_attention_is_fused(planned):
    for size, lengths in (("tiny", {64, 512, 4096}), ("base", {64, 512})):
        entries = planned(size=size)
        assert {workload.seq_len for _, workload in entries} == lengths
        assert not any(memory.unfused_attention(config, "float32") for config, _ in entries)


def test_a_shape_that_metal_does_not_fuse_is_named_and_its_scores_are_counted(planned):
    entries = planned(heads=4)
    assert {workload.seq_len for _, workload in entries} == {64, 512}
    assert "width 16" in memory.unfused_attention(entries[0][0], "float32")
    with pytest.raises(UserError, match=r"transformer-modern needs .* 5\.7 GB are available"):
        planned(heads=4, seq_lens=[4096])


def test_unequal_models_are_called_so(cli):
    matched, unmatched = (
        cli("profile", "--seq-lens", 8, "--layers", 1, "--repeats", 1, flag)
        for flag in ("--match", "--no-match")
    )
    assert "parameters differ" in unmatched.err
    assert "parameters differ" not in matched.err
    assert f" {parameters_of(make_config('triple', layers=1)) / 1e6:.3f}M " in matched.out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "triple", "--arch", "tripel"], "unknown architecture 'tripel'"),
        (["--mode", "backward"], "unknown mode 'backward'"),
        (["--seq-lens", "64,0"], "--seq-lens takes whole numbers"),
        (["--batch-size", "0"], "batch size must be 1 or more"),
        (["--repeats", "0"], "repeats must be 1 or more"),
        (["--dtype", "int8"], "unknown dtype"),
        (["--optimizer", "sgd"], "optimizer"),
        (["--d-model", "30"], "not divisible"),
        (["--layers", "1000000000"], "Reduce --d-model"),
        (["--plot", "speed.txt"], "cannot write a plot"),
        (["--seq-lens", "64,10000000000"], "GB are available"),
    ],
)
def test_a_mistake_is_refused_before_any_work(cli, monkeypatch, flags, message):
    monkeypatch.delattr(profiling, "compare")
    result = cli("profile", *flags)
    assert (result.code, result.out) == (1, "")
    assert message in result.err
