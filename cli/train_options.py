"""The flags of `train`, one for each field of the settings, so that flags and config files cannot drift."""

import dataclasses
import inspect
import typing
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal

import typer

from mlx_triple.training.settings import SECTION_OF, SECTIONS, flag

from . import common

SHARED = {
    "arch": common.Arch,
    "size": common.Size,
    "d_model": common.DModel,
    "layers": common.Layers,
    "heads": common.Heads,
    "state_dim": common.StateDim,
}
TRIE_PANEL = "Trie objective and depth routing (off by default)"
TRAINING_PANEL = "Training (defaults follow --arch and --size)"
# A field that is not here brings its own help. The model's other fields are set in a config file only.
HELP = {
    common.MODEL_PANEL: {
        "phrase_lookup": "Also predict by copying what followed a phrase before. On for triple, gated-delta.",
        "history": "Tokens that the phrase lookup reads back. Default: 65,536.",
        "dropout": "Share of activations dropped in training.",
        "max_positions": "Length of the position table, in models that have one: at least --seq-len.",
        "init_from": "Tune this run or Hub id: its weights, shape and tokenizer, at a lower rate.",
    },
    "Data": {
        "tokenizer": "byte, minimind, a folder with tokenizer.json, a SentencePiece .model or a Hub id."
    },
    TRAINING_PANEL: {
        "minutes": "Train for about this long, with the size, batch and steps that make the most of it.",
        "iters": "Updates in the whole run; with --resume, more extend it. Default: what suits the data.",
        "epochs": "Passes over the data, in place of --iters.",
        "batch_size": "Sequences in one forward pass, shared out among the processes of mlx.launch.",
        "seq_len": "Tokens in a sequence.",
        "optimizer": "The update rule.",
        "learning_rate": "The peak learning rate.",
        "weight_decay": "Decoupled weight decay.",
        "beta1": "Decay of Adam's mean gradient, and Muon's momentum.",
        "beta2": "Decay of the mean squared gradient.",
        "warmup": "Steps over which the learning rate rises.",
        "schedule": "How the learning rate falls after the warm-up.",
        "grad_clip": "Largest norm of the gradient; 0 for no clipping.",
        "grad_accumulation_steps": "Batches in one update.",
        "grad_checkpoint": "Recompute each layer in the backward pass, to save memory.",
        "dtype": "The type that the model computes in. Weights stay float32.",
        "seed": "Decides the first weights, the order of the data and dropout.",
    },
    "Saving and reporting": {
        "save_every": "Steps between checkpoints; 0 leaves it to --save-minutes.",
        "save_minutes": "Longest time between checkpoints; 0 for no limit.",
        "steps_per_report": "Steps between rows of metrics.jsonl.",
        "steps_per_eval": "Steps between validations; 0 for one. Default: a tenth of the run, or a pass.",
        "val_batches": "Batches in each validation.",
        "final_val_batches": "Batches in the last validation. Default: all, or what --minutes has time for.",
        "sample_every": "Steps between samples; 0 for one at the end only.",
        "sample_prompt": "The text that samples continue. Default: a few words of the validation data.",
        "sample_tokens": "Length of a sample; 0 for none.",
        "report_to": "Also send metrics to wandb or swanlab.",
        "project_name": "The project there.",
    },
}
_PANEL_OF = {name: panel for panel, texts in HELP.items() for name in texts}
_SECTION_PANELS = {"recipe": TRAINING_PANEL, "data": "Data", "trie": TRIE_PANEL}


def setting_parameters(hidden: Collection[str] = ()) -> Iterator[inspect.Parameter]:
    """Keyword parameters for Typer. Each defaults to None, which stands for "not given"."""
    hints = {section: typing.get_type_hints(kind) for section, kind in SECTIONS.items()}
    fields = {field.name: field for kind in SECTIONS.values() for field in dataclasses.fields(kind)}
    others = [name for name, section in SECTION_OF.items() if section != "model"]
    first = [*SHARED, *HELP[common.MODEL_PANEL], *(name for name in others if SECTION_OF[name] == "data")]
    for name in dict.fromkeys([*first, *_PANEL_OF, *others]):
        annotation = SHARED.get(name) or _annotation(
            fields[name], hints[SECTION_OF[name]][name], name in hidden
        )
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _annotation(field: dataclasses.Field[Any], hint: Any, hidden: bool) -> Any:
    name, section = field.name, SECTION_OF[field.name]
    panel = _PANEL_OF.get(name) or _SECTION_PANELS.get(section)
    text = HELP.get(panel or "", {}).get(name) or field.metadata.get("help", "")
    if typing.get_origin(hint) is Literal:
        text, hint = f"{text} One of: {', '.join(typing.get_args(hint))}.", str
    # Only these sections' defaults are the same at every size.
    fixed = section not in ("model", "recipe") and isinstance(field.default, int | float | str)
    default = str(field.default).lower() if fixed and field.default else False
    negatable = [f"{flag(name)}/--no-{flag(name)[2:]}"] if hint is bool else []
    return Annotated[
        hint | None,
        typer.Option(*negatable, help=text, show_default=default, rich_help_panel=panel, hidden=hidden),
    ]
