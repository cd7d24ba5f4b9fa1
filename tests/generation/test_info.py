import mlx.core as mx
import pytest

import mlx_triple
from mlx_triple.models.cost import count_parameters


def test_a_preset_has_the_published_figures(cli):
    facts = cli("info", "--arch", "transformer", "--seq-len", 128, "--json").json
    assert (facts["parameters"], round(facts["forward_flops"] / 1e6, 1)) == (174_848, 54.6)
    # A key and a value of width 64 in each of three layers.
    assert facts["cache_bytes_per_token"] == 3 * 2 * 64 * 4
    recurrent = cli("info", "--arch", "triple-latent", "--seq-len", 128, "--json").json
    # s and P for four heads in three layers, and the position.
    assert recurrent["cache_bytes"] == 3 * 4 * (16 + 16 * 16) * 4 + 4


@pytest.mark.parametrize("arch", ["triple", "transformer-modern"])
def test_a_run_has_the_cache_that_a_real_prompt_leaves(cli, run_of, arch):
    model, _ = mlx_triple.load(run_of(arch))
    cache = model.make_cache()
    model(mx.zeros((1, 256), mx.int32), cache)
    facts = cli("info", run_of(arch), "--seq-len", 256, "--json").json
    assert facts["cache_bytes"] == sum(part.nbytes for part in cache)
    assert facts["parameters"] == count_parameters(model) == facts["weight_bytes"] // 4
    assert f"{facts['parameters']:,}" in cli("info", run_of(arch)).out


@pytest.mark.parametrize(("arch", "size"), [("triple", "16"), ("gated-delta", "16"), ("transformer", "none")])
def test_every_recurrent_mixer_has_a_state_size(cli, arch, size):
    assert ["state", "size", size] in map(str.split, cli("info", "--arch", arch).out.splitlines())


def test_mistakes_are_named(cli, run_of, tmp_path):
    for args, cause in (
        ([tmp_path], "not a run"),
        ([run_of(), "--d-model", 8], "--d-model"),
        ([run_of("transformer"), "--seq-len", 1000], "position table"),
        (["--seq-len", 0], "seq-len"),
        (["--d-model", 30], "divisible"),
    ):
        result = cli("info", *args)
        assert result.code == 1 and cause in result.err
