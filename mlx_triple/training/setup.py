"""From settings to a trainer that is ready to step. Nothing here writes to the run folder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from .. import runs
from ..data import sources
from ..data.batches import BatchSource
from ..data.conversations import longest_chat
from ..data.corpus import Corpus, prepare_corpus
from ..data.holdout.saved import SPLIT, read_split
from ..data.run_files import divided_otherwise
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..errors import UserError
from ..models.build import make_model
from ..models.config import SIZES
from . import budget
from .clock import Clock
from .events import Observer, Totals
from .folder import Checkpoint, RunFolder
from .loop import Trainer
from .metrics import check_trackers
from .plan import check_fit, plan_steps
from .process import Peers
from .settings import LENGTHS, Settings, new_settings
from .validation import choose_prompt

# With any of these given, --minutes leaves the size alone.
SHAPING = ("size", "init_from", "d_model", "layers", "heads", "state_dim", "routing_depth")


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
    folder, length = str(runs.locate(source).absolute()), runs.read_config(source).get("seq_len")
    settings = new_settings({"tokenizer": folder, **given}, runs.model_config(source), length)
    if (
        "tokenizer" in given
        and load_tokenizer(given["tokenizer"]).fingerprint != load_tokenizer(folder).fingerprint
    ):
        raise UserError(f"--tokenizer {given['tokenizer']} is not the tokenizer of {source}: leave it out")
    return settings


def set_up(
    settings: Settings,
    given: Mapping[str, Any] | None,
    resumed: RunFolder | None,
    peers: Peers,
    observer: Observer,
    clock: Clock | None,
) -> Setup:
    """The quick checks come first. `given` is what the user chose for a new run, and None for a saved one.

    Only the first process has the folder of a `resumed` run.
    """
    options = settings.options
    check_trackers(options.report_to)
    if settings.recipe.batch_size < peers.size:
        raise UserError(
            f"--batch-size {settings.recipe.batch_size} cannot be shared by {peers.size} processes"
        )
    if clock and peers.size > 1:
        raise UserError("--minutes measures one machine: under mlx.launch, give --iters or --epochs")
    tokenizer = load_tokenizer(str(resumed.path.absolute()) if resumed else options.tokenizer)
    settings = replace(settings, model=replace(settings.model, vocab_size=tokenizer.vocab_size))
    check_fit(settings, peers.size, chats=True)  # which need the least
    checkpoint = resumed.read_checkpoint() if resumed else None
    is_resumed = peers.value_of_lead(checkpoint is not None)

    if is_resumed:
        corpus = _saved_corpus(settings, tokenizer, checkpoint, peers, observer)
    else:
        corpus = _new_corpus(settings, tokenizer, given, observer)
    if tokenizer.chat and (options.init_from or is_resumed):
        corpus = corpus._replace(tokenizer=tokenizer)
    if given is not None:
        settings = _fit_to_data(settings, given, corpus, peers, clock)
    check_fit(settings, peers.size, corpus.train.chats)
    prompt = choose_prompt(settings, corpus)
    source, settings = plan_steps(settings, corpus)
    trainer = _make_trainer(settings, source, peers)
    if checkpoint:
        checkpoint.restore(trainer)
        if trainer.step > settings.recipe.iters:
            raise UserError(
                f"{checkpoint.folder} is at step {trainer.step}, past the {settings.recipe.iters} asked for: "
                "the length counts from the start of the run"
            )
    elif options.init_from and not is_resumed:
        trainer.model.update(runs.load_model(options.init_from).parameters())
        trainer.model.set_dtype(mx.float32)
    _agree(peers, settings, corpus, trainer)
    return Setup(settings, corpus, trainer, checkpoint.totals if checkpoint else Totals(), prompt)


def _new_corpus(
    settings: Settings, tokenizer: Tokenizer, given: Mapping[str, Any] | None, observer: Observer
) -> Corpus:
    start, longest = settings.options.init_from, None
    if given is not None and settings.trie.objective == "windows":
        table_is_fixed = start or "max_positions" in given
        longest = longest_chat(
            settings.model if table_is_fixed else replace(settings.model, max_positions=None)
        )
    return prepare_corpus(
        settings.data,
        tokenizer,
        settings.recipe.seq_len,
        observer.tokenizing,
        parent=runs.locate(start) if start else None,
        longest_chat=longest,
        asked="seq_len" in (given or ()),
    )


def _saved_corpus(
    settings: Settings, tokenizer: Tokenizer, checkpoint: Checkpoint | None, peers: Peers, observer: Observer
) -> Corpus:
    for entry in (*settings.data.data, *settings.data.val_data):
        if not sources.exists(entry):
            raise UserError(f"this run's data is not at {entry}: give its place with --data or --val-data")
    saved = None
    if checkpoint:
        saved = checkpoint.fingerprints, checkpoint.train_tokens, read_split(checkpoint.folder)
        if saved[2] is None and settings.data.version > 1:
            raise UserError(f"{checkpoint.folder} is damaged: {SPLIT} is missing")
    fingerprints, train_tokens, split = peers.value_of_lead(saved)
    corpus = prepare_corpus(
        settings.data, tokenizer, settings.recipe.seq_len, observer.tokenizing, fingerprints, split=split
    )
    if train_tokens != len(corpus.train):
        raise divided_otherwise()
    return corpus


def _fit_to_data(
    settings: Settings, given: Mapping[str, Any], corpus: Corpus, peers: Peers, clock: Clock | None
) -> Settings:
    """Settle what a new run leaves to its data: the length of chats, and the budget if none was given."""

    def fitted(settings: Settings) -> Settings:
        length, table = (
            corpus.seq_len if corpus.train.chats else settings.recipe.seq_len,
            settings.model.max_positions,
        )
        model = replace(
            settings.model, vocab_size=corpus.tokenizer.vocab_size, max_positions=table and max(table, length)
        )
        if model.phrase_lookup and "given_trust" not in given:
            # The network would find the template, which it is never asked to predict, as unlikely as a key.
            model = replace(model, given_trust=not (corpus.train.chats and settings.data.replies_only))
        return replace(settings.changed(seq_len=length), model=model)

    def probe(settings: Settings) -> Trainer:
        return _make_trainer(settings, plan_steps(settings, corpus)[0], peers)

    if clock:
        sizes = (
            [settings]
            if given.keys() & SHAPING
            else [new_settings({**given, "size": size}) for size in SIZES]
        )
        check_fit(fitted(sizes[0]), peers.size, corpus.train.chats)
        settings = clock.choose([fitted(size) for size in sizes], corpus, given, probe)
    elif given.keys() & LENGTHS or settings.trie.objective == "trie":
        return fitted(settings)
    else:
        tokens, settings = settings.recipe.batch_size * settings.recipe.seq_len, fitted(settings)
        settings = budget.with_steps(settings, corpus, budget.default_steps(settings, corpus, tokens), given)
    budget.describe_coverage(settings, corpus)
    return settings


def _make_trainer(settings: Settings, source: BatchSource, peers: Peers) -> Trainer:
    options = settings.options
    mx.random.seed(options.seed)
    model = make_model(settings.model)
    model.eval()
    return Trainer(
        model,
        settings.recipe,
        source,
        seed=options.seed,
        dtype=options.dtype,
        gradient_checkpointing=options.grad_checkpoint,
        group=peers.group,
    )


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
