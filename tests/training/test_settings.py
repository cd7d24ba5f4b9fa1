import json
from pathlib import Path

import pytest

from mlx_triple import ARCHITECTURES, SIZES, UserError, runs
from mlx_triple.cli.train_options import setting_parameters
from mlx_triple.models.config import make_config
from mlx_triple.training.config_file import read_config_file
from mlx_triple.training.recipe import make_recipe
from mlx_triple.training.settings import SECTION_OF, Settings, merge, new_settings
from tests.training.support import flags

FILES = {
    "a.yaml": "size: small\nlearning-rate: 3e-5\nbatch_size: 7\nrouting: off\npack: false\n",
    "a.toml": 'size = "small"\nlearning-rate = 3e-5\nbatch_size = 7\nrouting = "off"\npack = false\n',
    "a.json": '{"size": "small", "learning_rate": 3e-5,\n"batch-size": 7, "routing": "off", "pack": false}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_flags_beat_the_file_and_the_file_beats_the_size(name, encoding, newline):
    Path(name).write_text(FILES[name], encoding=encoding, newline=newline)
    settings = new_settings(merge(read_config_file(name), {"batch_size": 5, "learning_rate": None}))
    assert settings.recipe == make_recipe("triple", "small", learning_rate=3e-5, batch_size=5)
    assert not settings.data.pack


def test_the_command_takes_a_file_with_a_folder_and_a_length_that_a_flag_replaces(cli, no_plots):
    Path("a.yml").write_text("out: here\nepochs: 50\nffn_ratio: 2\n")
    assert cli("train", "--config=a.yml", *flags(iters=1), "--json").json["step"] == 1
    assert json.loads(Path("here/config.json").read_text())["ffn_ratio"] == 2


@pytest.mark.parametrize(
    "text, cause",
    [
        ("learning_rte: 0.1", "'learning_rte' in a.yaml: did you mean learning_rate"),
        ("vocab_size: 9", "the tokenizer decides"),
        ("iters: many", "iters must be a whole number"),
        ("pack: 3", "pack must be true or false"),
        ("data: 3", "data must be a path"),
        ("arch: [1]", "unknown architecture"),
        ("- iters", "must map names"),
        ("iters: [", "cannot read"),
        ("seq-len: 1\nseq_len: 2", "seq_len is set twice"),
        ("[" * 100_000, "nested too deeply"),
        ("epochs: 1e300", "epochs must be at most"),
        ("iters: " + "9" * 400, "iters must be at most"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_explained(text, cause):
    Path("a.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        new_settings(merge(read_config_file("a.yaml"), {}))


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.yaml", "data: a.txt\ndata: b.txt"),
        ("a.json", '{"data": "a.txt", "data": "b.txt"}'),
        ("a.toml", 'data = "a.txt"\ndata = "b.txt"'),
    ],
)
def test_a_repeated_key_is_refused(name, text):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=r"data is set twice|overwrite a value \(at"):
        read_config_file(name)


def test_every_setting_outside_the_model_has_a_flag_with_help():
    helps = {each.name: each.annotation.__metadata__[0].help for each in setting_parameters()}
    assert {name for name, section in SECTION_OF.items() if section != "model"} <= helps.keys()
    assert all(helps.values())


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_settings_survive_json_and_any_table_covers_the_length(arch):
    for size in (None, *SIZES):
        settings = new_settings(merge({}, {"arch": arch, "size": size, "seq_len": 777}))
        assert settings.model.max_positions in (None, 777)
        assert Settings.from_dict(json.loads(json.dumps(settings.to_dict()))) == settings


def test_a_run_that_starts_from_another_takes_its_length_and_a_quarter_of_its_sizes_rate():
    start = make_config("triple", "base")
    assert new_settings({}, start).recipe == make_recipe("triple", "base", learning_rate=5e-4)
    assert new_settings({}, start, 100).recipe.seq_len == 100
    chosen = new_settings({"learning_rate": 0.1, "seq_len": 7}, start, 100).recipe
    assert (chosen.learning_rate, chosen.seq_len) == (0.1, 7)
    with pytest.raises(UserError, match="its --size is base, not large"):
        new_settings({"size": "large"}, start)


def test_the_lookup_has_flags_and_routing_gives_triple_keys_and_values(cli, no_plots):
    def config(out, *words):
        assert cli("train", "--out", out, *flags(iters=1), *words, "--json").json["step"] == 1
        return runs.model_config(out)

    assert not config("without", "--no-phrase-lookup").phrase_lookup
    assert config("short", "--history=100").history == 100
    assert config("longer", "--init-from=short", "--history=200").history == 200
    assert config("routed", "--routing=static", "--routing-depth=3").query == "token"
    assert new_settings({"arch": "transformer-modern", "phrase_lookup": True}).model.phrase_lookup
    with pytest.raises(UserError, match="needs --phrase-lookup"):
        new_settings({"arch": "transformer", "history": 100})
