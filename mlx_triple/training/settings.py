"""Every setting of a run: where each comes from, and which of them a resumed run may change."""

import dataclasses
import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..data.config import DataConfig
from ..errors import UserError
from ..models.config import ModelConfig, make_config, size_of
from ..support.fields import check_fields
from ..trie import config as trie_config
from ..trie.config import TrieConfig
from .recipe import Recipe, make_recipe

DEFAULT_ARCH = "triple"
MAX_SEED = 2**32 - 1
# --init-from trains at this share of the recipe's rate: the whole would undo what the weights know.
TUNING_RATE = 0.25


@dataclass(frozen=True)
class RunOptions:
    """The settings that belong to no model, recipe or data source. `train --help` explains each."""

    size: str | None = None
    tokenizer: str = "byte"
    init_from: str | None = None
    epochs: float | None = None
    minutes: float | None = None
    seed: int = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    grad_accumulation_steps: int = 1
    grad_checkpoint: bool = False
    save_every: int = 0
    save_minutes: float = 5.0
    steps_per_report: int = 10
    steps_per_eval: int | None = None
    val_batches: int = 25
    final_val_batches: int | None = None
    sample_every: int = 0
    sample_prompt: str | None = None
    sample_tokens: int = 200
    report_to: str | None = None
    project_name: str = "mlx-triple"

    def __post_init__(self) -> None:
        off = ("save_every", "save_minutes", "steps_per_eval", "sample_every", "sample_tokens")
        check_fields(self, may_be_zero=("seed", *off))
        if self.seed > MAX_SEED:
            raise UserError(f"seed must be at most {MAX_SEED}, not {self.seed}")


SECTIONS: dict[str, Any] = {
    "model": ModelConfig,
    "recipe": Recipe,
    "data": DataConfig,
    "trie": TrieConfig,
    "options": RunOptions,
}
# The tokenizer decides the size of the vocabulary, and the run's format how its data is read.
SECTION_OF = {
    field.name: section
    for section, kind in SECTIONS.items()
    for field in dataclasses.fields(kind)
    if field.name not in ("vocab_size", "version")
}
# The ways to say how long a run is. A resumed run may get a new length, though not by the clock.
COUNTED_LENGTHS = ("iters", "epochs", "super_epochs")
LENGTHS = (*COUNTED_LENGTHS, "minutes")
# None of these changes what a step computes. The data may move, and is recognised by its content.
FREE_ON_RESUME = (
    *("data", "val_data", "grad_checkpoint", "save_every", "save_minutes", "steps_per_report"),
    *("steps_per_eval", "sample_every", "sample_prompt", "sample_tokens", "report_to", "project_name"),
)


@dataclass(frozen=True)
class Settings:
    """A run, with every default filled in, so that later versions with other defaults resume it alike."""

    model: ModelConfig
    recipe: Recipe
    data: DataConfig
    trie: TrieConfig
    options: RunOptions

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Settings":
        parts, saved = {}, {**saved, "data": {"version": 1, **saved["data"]}}
        for section, kind in SECTIONS.items():
            names = {field.name for field in dataclasses.fields(kind)}
            parts[section] = kind(**{name: saved[section][name] for name in names & set(saved[section])})
        return cls(**parts)

    def value(self, name: str) -> Any:
        return getattr(getattr(self, SECTION_OF[name]), name)

    def changed(self, **values: Any) -> "Settings":
        parts = {section: replace(getattr(self, section), **_part(values, section)) for section in SECTIONS}
        return Settings(**parts)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_names(values: Mapping[str, Any], where: str = "") -> None:
    for name in values:
        if name == "vocab_size":
            raise UserError(f"vocab_size{where} is no setting: the tokenizer decides it")
        if name not in SECTION_OF:
            near = difflib.get_close_matches(name, SECTION_OF, n=1)
            advice = f"did you mean {near[0]}?" if near else "mlx-triple train --help lists them"
            raise UserError(f"unknown setting {name!r}{where}: {advice}")


def merge(from_file: Mapping[str, Any], from_flags: Mapping[str, Any]) -> dict[str, Any]:
    """What the user asked for: flags beat the file, and None is no answer."""
    check_names(from_flags)
    file, flags = ({k: v for k, v in values.items() if v is not None} for values in (from_file, from_flags))
    if flags.keys() & LENGTHS:
        file = {name: value for name, value in file.items() if name not in LENGTHS}
    given = file | flags
    if len(lengths := [flag(name) for name in LENGTHS if name in given]) > 1:
        raise UserError(f"{' and '.join(lengths)} each set the length of the run: give one of them")
    # Absolute paths mean the same when the run is resumed from another folder.
    for name in given.keys() & ("tokenizer", "init_from"):
        path = Path(str(given[name])).expanduser()
        is_path = str(given[name]) not in ("", "byte") and path.exists()
        given[name] = str(path.absolute() if is_path else given[name])
    for name in given.keys() & ("data", "val_data"):
        given[name] = DataConfig(given[name]).resolved().data
    return given


def new_settings(
    given: Mapping[str, Any], start: ModelConfig | None = None, trained_length: int | None = None
) -> Settings:
    """A new run's settings, before its data is known. `start` is the model whose weights it begins with."""
    options, shape = RunOptions(**_part(given, "options")), _part(given, "model")
    arch = start.arch if start else shape.get("arch", DEFAULT_ARCH)
    trie, overrides = TrieConfig(**_part(given, "trie")), _part(given, "recipe")
    data = DataConfig(**_part(given, "data"))
    if trie.objective == "trie":
        if options.grad_accumulation_steps > 1:
            raise UserError(
                "a trie step takes a whole prefix group, so --grad-accumulation-steps does not apply"
            )
        if options.minutes:
            raise UserError("--objective trie trains for whole epochs, so --minutes does not apply")
        if options.epochs is not None:
            trie, options = replace(trie, super_epochs=_whole(options.epochs)), replace(options, epochs=None)
        data = replace(data, mask_prompt=bool(data.mask_prompt))
    trie, overrides = trie_config.resolve(trie, overrides)
    size = options.size
    if start:
        nearest = size_of(start)
        if size and size != nearest:
            raise UserError(f"--init-from keeps the shape of its model: its --size is {nearest}, not {size}")
        # With no size named, the paper's models at their own shape keep the paper's recipe.
        if nearest != "tiny":
            size = nearest
    recipe = make_recipe(arch, size, **overrides)

    if start:
        # No weight depends on these.
        model = replace(start, **{name: shape.pop(name) for name in ("dropout", "history") if name in shape})
        _refuse_changes(shape, start.to_dict(), "--init-from keeps the shape of its model")
        length = trained_length or min(recipe.seq_len, model.max_positions or recipe.seq_len)
        tuning: dict[str, Any] = {"learning_rate": TUNING_RATE * recipe.learning_rate, "seq_len": length}
        recipe = replace(recipe, **tuning | overrides)
    else:
        model = make_config(**{**shape, "arch": arch, "size": options.size})
        if trie.routing != "off" and arch == DEFAULT_ARCH and "query" not in shape:
            # Depth routing acts on keys and values, which only the token lookup gives this model.
            model = make_config(**{**shape, "arch": arch, "size": options.size, "query": "token"})
        if model.max_positions and "max_positions" not in shape:
            model = replace(model, max_positions=max(model.max_positions, recipe.seq_len))
    if "history" in given and not model.phrase_lookup:
        raise UserError("--history is the reach of the phrase lookup, so it needs --phrase-lookup")
    model.check_length(recipe.seq_len)
    trie.check_model(model)
    trie.check_context(recipe.seq_len)
    return Settings(model, recipe, data, trie, options)


def resumed_settings(saved: Settings, given: Mapping[str, Any]) -> Settings:
    """The saved settings with a new length, if one is given. Repeating a saved value is no change."""
    changes = {name: value for name, value in given.items() if name in (*COUNTED_LENGTHS, *FREE_ON_RESUME)}
    fixed = {name: value for name, value in given.items() if name not in changes}
    _refuse_changes(
        fixed,
        {name: saved.value(name) for name in fixed},
        "--resume continues a run as it began (--init-from starts a new one from its weights)",
    )
    if saved.trie.objective == "trie" and "epochs" in changes:
        changes["super_epochs"] = _whole(changes.pop("epochs"))
    if changes.keys() & LENGTHS:
        changes = {"epochs": None, "super_epochs": None, "minutes": None} | changes
    return saved.changed(**changes)


def _part(values: Mapping[str, Any], section: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if SECTION_OF[name] == section}


def _whole(epochs: float) -> int:
    if epochs % 1:
        raise UserError(f"--objective trie trains for whole epochs, not {epochs}")
    return int(epochs)


def _refuse_changes(given: Mapping[str, Any], saved: Mapping[str, Any], why: str) -> None:
    changes = [
        f"{flag(name)} is {'not set' if saved[name] is None else saved[name]}, not {value}"
        for name, value in given.items()
        if value != saved[name]
    ]
    if changes:
        raise UserError(f"{why}: its {'; its '.join(changes)}")
