"""From settings to a trainer that is ready to step. Nothing here writes to the run folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from .. import runs
from ..data.corpus import Corpus, prepare_corpus
from ..data.tokenizer import load_tokenizer
from ..errors import UserError
from ..models.build import make_model
from ..models.memory import Workload, check_memory
from .events import Observer, Totals
from .folder import RunFolder
from .loop import Trainer
from .metrics import check_trackers
from .plan import plan_steps
from .process import Peers
from .settings import Settings, new_settings
from .validation import choose_prompt


class Setup(NamedTuple):
    settings: Settings
    corpus: Corpus
    trainer: Trainer
    totals: Totals
    prompt: str


def settings_of_new_run(given: Mapping[str, Any]) -> Settings:
    if "init_from" not in given:
        return new_settings(given)
    source = given["init_from"]
    if "quantization" in runs.read_config(source):
        raise UserError(
            f"{source} is quantized, so --init-from cannot train its weights: name the original run"
        )
    folder = str(runs.locate(source).absolute())
    settings = new_settings({"tokenizer": folder, **given}, runs.model_config(source))
    if (
        "tokenizer" in given
        and load_tokenizer(given["tokenizer"]).fingerprint != load_tokenizer(folder).fingerprint
    ):
        raise UserError(f"--tokenizer {given['tokenizer']} is not the tokenizer of {source}: leave it out")
    return settings


def set_up(settings: Settings, resumed: RunFolder | None, peers: Peers, observer: Observer) -> Setup:
    """The quick checks come first. Only the first process has the folder of a `resumed` run."""
    options = settings.options
    check_trackers(options.report_to)
    if settings.recipe.batch_size < peers.size:
        raise UserError(
            f"--batch-size {settings.recipe.batch_size} cannot be shared by {peers.size} processes"
        )
    tokenizer = load_tokenizer(str(resumed.path.absolute()) if resumed else options.tokenizer)
    settings = replace(settings, model=replace(settings.model, vocab_size=tokenizer.vocab_size))
    _check_memory(settings, peers.size)
    checkpoint = resumed.read_checkpoint() if resumed else None

    # Local data is saved by its absolute path, and a data set by its name.
    for path in map(Path, (*settings.data.data, *settings.data.val_data)) if resumed else ():
        if path.is_absolute() and not path.exists():
            raise UserError(f"this run's data is not at {path}: give its place with --data or --val-data")
    unchanged = checkpoint.fingerprints if checkpoint else None
    corpus = prepare_corpus(
        settings.data, tokenizer, settings.recipe.seq_len, observer.tokenizing, unchanged=unchanged
    )
    prompt = choose_prompt(settings, corpus)
    source, settings = plan_steps(settings, corpus)
    is_resumed = peers.value_of_lead(checkpoint is not None)
    mx.random.seed(options.seed)
    model = make_model(settings.model)
    model.eval()
    if options.init_from and not is_resumed:
        model.update(runs.load_model(options.init_from).parameters())
    trainer = Trainer(
        model,
        settings.recipe,
        source,
        seed=options.seed,
        dtype=options.dtype,
        gradient_checkpointing=options.grad_checkpoint,
        group=peers.group,
    )
    if checkpoint:
        if checkpoint.train_tokens != len(corpus.train):
            raise UserError("the files are this run's, but --data and --val-data divide them in another way")
        checkpoint.restore(trainer)
        if trainer.step > settings.recipe.iters:
            raise UserError(
                f"{checkpoint.folder} is at step {trainer.step}, past the {settings.recipe.iters} asked for: "
                "the length counts from the start of the run"
            )
    _agree(peers, settings, corpus, trainer)
    return Setup(settings, corpus, trainer, checkpoint.totals if checkpoint else Totals(), prompt)


def _check_memory(settings: Settings, processes: int) -> None:
    recipe, options = settings.recipe, settings.options
    rows, micro_batches = -(-recipe.batch_size // processes), options.grad_accumulation_steps
    work = Workload(
        "train", recipe.seq_len, rows, options.dtype, recipe.optimizer, options.grad_checkpoint, micro_batches
    )
    advice = "--batch-size (--grad-accumulation-steps makes up for it) or --seq-len"
    advice += "" if options.grad_checkpoint else ", or add --grad-checkpoint"
    check_memory(settings.model, work, advice)


def _agree(peers: Peers, settings: Settings, corpus: Corpus, trainer: Trainer) -> None:
    """Give every process the first one's state, once they are known to train alike on the same tokens."""
    own = [repr((settings.model, settings.recipe, settings.options.seed)), corpus.tokenizer.fingerprint]
    lead, fingerprints, trainer.step = peers.value_of_lead([own, corpus.fingerprints, trainer.step])
    if lead != own:
        raise UserError(f"process {peers.rank} has other settings, or another tokenizer, than process 0")
    corpus.check_unchanged(fingerprints)
    trainer.model.update(peers.arrays_of_lead(trainer.model.parameters()))
    if trainer.step:
        trainer.optimizer.state = peers.arrays_of_lead(trainer.optimizer.state)
