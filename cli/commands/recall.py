"""mlx-triple recall"""

from statistics import fmean
from typing import Annotated

import typer

from .. import common

TASK_PANEL, TRAINING_PANEL, SCORING_PANEL = "Task", "Training", "Scoring"


def _option(panel: str, text: str, default: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, show_default=default, rich_help_panel=panel)


def recall(
    arch: common.Arch = None,
    size: common.Size = None,
    d_model: common.DModel = None,
    layers: common.Layers = None,
    heads: common.Heads = None,
    state_dim: common.StateDim = None,
    gate_bias: Annotated[
        float | None, _option(common.MODEL_PANEL, "Starting bias of the retrieval gate.", "the model's")
    ] = None,
    task: Annotated[
        str | None, _option(TASK_PANEL, "paper, mqar, needle, multikey-needle or variable-tracking.", "paper")
    ] = None,
    seq_len: Annotated[int | None, _option(TASK_PANEL, "Length in training.", "128; mqar 256")] = None,
    pairs: Annotated[
        int | None, _option(TASK_PANEL, "Key-value pairs, or chains of variables.", "the task's")
    ] = None,
    seeds: Annotated[
        str, typer.Option(help="One model is trained for each.", rich_help_panel=TRAINING_PANEL)
    ] = "7",
    iters: Annotated[int | None, _option(TRAINING_PANEL, "Training steps.", "200")] = None,
    batch_size: Annotated[int | None, _option(TRAINING_PANEL, "Samples a step.", "32")] = None,
    learning_rate: Annotated[
        float | None, _option(TRAINING_PANEL, "AdamW's constant rate.", "3e-4; 3e-3 for other tasks")
    ] = None,
    warmup: Annotated[int | None, _option(TRAINING_PANEL, "Warm-up steps.", "0")] = None,
    curriculum_steps: Annotated[
        int | None, _option(TRAINING_PANEL, "Steps over which the length rises to --seq-len.", "0")
    ] = None,
    curriculum_start: Annotated[int | None, _option(TRAINING_PANEL, "Length it rises from.", "32")] = None,
    eval_seq_len: Annotated[int | None, _option(SCORING_PANEL, "Length in scoring.", "--seq-len")] = None,
    eval_pairs: Annotated[int | None, _option(SCORING_PANEL, "Pairs in scoring.", "--pairs")] = None,
    eval_samples: Annotated[
        int | None, _option(SCORING_PANEL, "Fresh samples to score.", "2,048 answers' worth")
    ] = None,
    as_json: common.JsonFlag = False,
) -> None:
    """Train on a synthetic recall task and report accuracy by seed."""
    given = {name: value for name, value in locals().items() if value is not None}
    from dataclasses import fields

    from rich.progress import Progress

    from mlx_triple.data.recall_tasks import TASKS
    from mlx_triple.measuring import recall as library

    config = library.RecallConfig(
        **{f.name: given[f.name] for f in fields(library.RecallConfig) if f.name in given}
    )
    shape = {name: given.get(name) for name in ("d_model", "layers", "heads", "state_dim", "gate_bias")}
    model_config = config.model_config(arch or "triple", size, shape)
    results = []
    for seed in common.parse_integers(seeds, "--seeds", minimum=0):
        trainer = library.start(config, model_config, seed)
        with Progress(console=common.console, transient=True, disable=not common.console.is_terminal) as bar:
            losses = [
                step.loss for step in bar.track(trainer.run(), config.iters, description=f"seed {seed}")
            ]
        accuracy = library.accuracy(trainer.model, config, seed)
        common.console.print(f"seed {seed}: {accuracy:.1%} after {config.iters} steps")
        results.append({"seed": seed, "accuracy": accuracy, "train_loss": losses[-1]})

    if TASKS[config.task].ruler:
        common.console.print(
            "This is a token-level form of a RULER task: not comparable with RULER's scores."
        )
    if as_json:
        about = {"arch": model_config.arch, "task": config.task, "eval_seq_len": config.scored[0]}
        common.emit_json([{**result, **about} for result in results])
    else:
        rows = [(result["seed"], f"{result['accuracy']:.1%}") for result in results]
        mean = fmean(result["accuracy"] for result in results)
        common.print_table(["seed", "accuracy"], [*rows, ("mean", f"{mean:.1%}")])


def register(app: typer.Typer) -> None:
    app.command()(recall)
