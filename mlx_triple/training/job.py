"""`train`: the whole job in one call, from settings to a finished run folder."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .. import ops, runs
from ..data.holdout.saved import write_split
from ..errors import UserError
from ..models.cost import count_parameters
from .clock import Clock
from .config_file import read_config_file
from .events import Interrupted, Observer, Start, Summary
from .folder import RunFolder, SaveError, check_writable
from .loop import DivergenceError, StepResult, Trainer
from .process import Peers, StopRequest, stay_awake
from .recorder import Recorder
from .settings import Settings, merge, resumed_settings
from .setup import Setup, set_up, settings_of_new_run

logger = logging.getLogger(__name__)


def train(
    out: str | Path | None = None,
    *,
    resume: bool = False,
    config: str | Path | None = None,
    observer: Observer | None = None,
    **settings: Any,
) -> Summary:
    """Train a model into the folder `out`, by default a fresh one under runs/.

    `settings` are the flags of `mlx-triple train` with underscores, and beat those in the file `config`.
    A mistake raises `UserError` before anything is written. Ctrl-C, SIGTERM and SIGHUP save the run and
    raise `Interrupted`.
    """
    from_file = read_config_file(config) if config is not None else {}
    out_in_file = from_file.pop("out", None)
    out = out_in_file if out is None else out
    given = merge(from_file, settings)
    if resume and out is None:
        raise UserError("--resume needs --out, the folder of the run to continue")
    peers, clock = Peers(), None
    observer = observer if observer and peers.leads else Observer()
    folder = RunFolder(Path(str(out)).expanduser()) if out is not None and peers.leads else None

    with ExitStack() as held:
        held.enter_context(stay_awake())
        if resume:
            resolved = _reopen(folder, given, peers, held)
        else:
            resolved = settings_of_new_run(given)
            clock = Clock(resolved.options.minutes) if resolved.options.minutes else None
            if folder:
                folder.check_unused()
            elif peers.leads:
                check_writable(runs.DEFAULT_PARENT)
        resumed = folder if resume and folder and folder.has_begun else None
        setup = set_up(resolved, None if resume else given, resumed, peers, observer, clock)

        stop = StopRequest()
        held.enter_context(stop.listening())
        recorder = None
        if peers.leads:
            folder = folder or RunFolder.fresh(resolved.model.arch)
            if not resume:
                held.enter_context(folder.locked())
                # Another process may have taken the folder while this one read the data.
                folder.check_unused()
            recorder = Recorder(_begin(folder, setup), setup, observer, stop, clock)
            observer.started(_start(recorder, peers))
            signal = _recorded_steps(recorder, peers, stop)
        else:
            signal = _steps(setup.trainer, peers, stop, lambda _: None)

    fields = peers.value_of_lead(_results(recorder) if recorder else None)
    summary = Summary(**fields, rank=peers.rank)
    if signal := signal or stop.signal:
        raise Interrupted(signal, summary)
    if recorder and (summary.val_loss or 0) > 2 * math.log(setup.settings.model.vocab_size):
        logger.warning("The model is far worse than guessing. Try a lower --learning-rate, or more data.")
    return summary


def _reopen(folder: RunFolder | None, given: dict[str, Any], peers: Peers, held: ExitStack) -> Settings:
    """Lock the run and read its settings. The other processes may be on machines without the folder."""
    saved = None
    if folder:
        folder.check_resumable()
        held.enter_context(folder.locked())
        saved = folder.read_settings().to_dict()
    return resumed_settings(Settings.from_dict(peers.value_of_lead(saved)), given)


def _begin(folder: RunFolder, setup: Setup) -> RunFolder:
    settings, corpus = setup.settings, setup.corpus
    folder.write_settings(settings)
    if not folder.has_begun:
        runs.describe_model(folder.path, settings.model, corpus.tokenizer, settings.recipe.seq_len)
        write_split(folder.path, corpus.split)
    return folder


def _start(recorder: Recorder, peers: Peers) -> Start:
    settings, corpus, trainer = recorder.settings, recorder.corpus, recorder.trainer
    sizes = count_parameters(trainer.model), len(corpus.train), len(corpus.val)
    return Start(
        recorder.folder.path, settings, trainer.step, *sizes, corpus.train.chats, peers.size, recorder.prompt
    )


def _steps(
    trainer: Trainer, peers: Peers, stop: StopRequest, after_step: Callable[[StepResult], None]
) -> int:
    """Train to the end, or until any process gets a signal. Returns that signal, or 0."""
    while trainer.step < (recipe := trainer.recipe).iters:
        for result in trainer.run():
            after_step(result)
            if signal := peers.largest(stop.signal):
                return signal
            if trainer.recipe is not recipe:  # --minutes changed the length, and so the next step's rate
                break
    return peers.largest(stop.signal)


def _recorded_steps(recorder: Recorder, peers: Peers, stop: StopRequest) -> int:
    """`_steps`, ending with the newest sound weights on the disk however it ends."""
    try:
        try:
            recorder.report()
            signal = _steps(recorder.trainer, peers, stop, recorder.after_step)
        except (DivergenceError, SaveError):
            raise
        except (Exception, SystemExit):
            # A closed terminal or a failing tracker must not cost the steps since the last save.
            recorder.save()
            # Ctrl-C also reaches the compiler that MLX runs on a CPU, whose death surfaces here.
            if not stop.signal or peers.size > 1:
                raise
            signal = stop.signal
        recorder.save()
    except (DivergenceError, SaveError) as error:
        kept = f"The run in {recorder.folder.path} keeps its checkpoint of step {recorder.folder.saved_step}."
        error.args = (f"{error} {kept}",)
        raise
    recorder.plot()
    return signal


def _results(recorder: Recorder) -> dict[str, Any]:
    trainer, totals, last = recorder.trainer, recorder.totals, recorder.log.last
    current = last if last["step"] == trainer.step else {}
    return {
        "out": str(recorder.folder.path),
        "arch": trainer.model.config.arch,
        "step": trainer.step,
        "iters": trainer.recipe.iters,
        "resumed_from": recorder.first_step,
        "parameters": count_parameters(trainer.model),
        "backend": ops.backend(),
        "train_loss": current.get("train_loss", totals.loss),
        **{name: current.get(f"full_{name}") for name in Summary.__annotations__ if name.startswith("val_")},
        "best_step": recorder.best.notes.get("step"),
        "tokens": totals.tokens,
        "seconds": totals.seconds,
        "tokens_per_second": totals.tokens_per_second or None,
    }
