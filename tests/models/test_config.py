import pytest

from mlx_triple import UserError, build_model
from mlx_triple.models.config import ModelConfig, make_config
from mlx_triple.models.cost import count_parameters, forward_flops

MINIMIND = {"vocab_size": 6400, "max_positions": 96, "d_model": 96, "layers": 2, "state_dim": 24}


@pytest.mark.parametrize(
    ("arch", "shape", "count"),
    [
        ("transformer", {}, 174_848),
        ("triple-latent", {}, 187_928),
        ("triple-latent", {"d_model": 60}, 170_424),
        ("triple-slot", {}, 188_024),
        ("triple-slot", {"d_model": 60}, 170_520),
        ("triple-hybrid", {}, 208_472),
        ("triple-hybrid", {"d_model": 56}, 169_424),
        ("triple-hybrid", {"state_dim": 8}, 177_752),
        ("gated-hybrid", {"state_dim": 8}, 214_939),
        ("transformer-swiglu", MINIMIND, 920_256),
        ("triple-latent", MINIMIND, 866_704),
        ("triple-hybrid", MINIMIND, 912_880),
        ("gated-hybrid", MINIMIND, 956_274),
        ("transformer-plus-triple", MINIMIND, 1_051_112),
    ],
)
def test_parameter_counts_are_the_papers(arch, shape, count):
    assert count_parameters(build_model(arch, **shape)) == count


@pytest.mark.parametrize(
    ("arch", "published"),
    [
        ("transformer", [24.1, 54.6, 369.3]),
        ("triple-hybrid", [21.8, 43.5, 174.0]),
        ("gated-hybrid", [25.8, 52.1, 220.9]),
    ],
)
def test_flops_are_the_papers(arch, published):
    config = make_config(arch, state_dim=8)
    assert [round(forward_flops(config, n, as_published=True) / 1e6, 1) for n in (64, 128, 512)] == published


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": "tripel"}, "unknown architecture 'tripel'"),
        ({"size": "huge"}, "unknown size 'huge'"),
        ({"d_model": 65}, "not divisible by 4 heads"),
        ({"heads": 0}, "heads must be above 0"),
        ({"layers": 2.5}, "layers must be a whole number"),
        ({"dropout": 1.0}, "dropout must be below 1"),
        ({"fusion": "product"}, "unknown fusion"),
        ({"widht": 8}, "unknown model setting 'widht'"),
        ({"arch": "transformer-modern", "d_model": 60}, "even head width"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        make_config(**{"arch": "triple", **arguments})


def test_a_config_survives_its_dictionary():
    config = make_config("triple", "small", max_positions=128)
    assert config.max_positions is None
    assert ModelConfig.from_dict({**config.to_dict(), "model_type": "mlx_triple"}) == config


@pytest.mark.parametrize(("size", "about"), [("tiny", 2e5), ("small", 8e5), ("base", 1e7), ("large", 5e7)])
def test_each_size_has_about_its_parameters(size, about):
    assert count_parameters(build_model("triple", size)) == pytest.approx(about, rel=0.06)
