"""The way from a prompt's ids to text: read the prompt, start a batch, and step it to its end."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import mlx.core as mx

from ..errors import UserError
from ..evaluation import evaluation_mode
from ..ops.lookup_plain import BUCKETS
from . import PREFILL_STEP_SIZE, Completion, Sample
from .batch import Batch, Row
from .prompts import PromptCache, Reading
from .sampling import Sampling
from .step import Step
from .streaming import TextStream

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.triple import LanguageModel
    from ..ops import PhraseIndex

Context: TypeAlias = "str | Path | Sequence[str | Path] | PhraseIndex | None"


class Decoder:
    """What the prompts to one model share. The weights must not change while it is in use."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        context: Context = None,
        cache: PromptCache | None = None,
        prefill_step_size: int = PREFILL_STEP_SIZE,
    ) -> None:
        if prefill_step_size < 1:
            raise UserError(f"prefill-step-size must be 1 or more; got {prefill_step_size}")
        if cache is not None and not (isinstance(cache, PromptCache) and cache.model is model):
            raise UserError("cache must be a PromptCache that was made or loaded for this model")
        self.model, self.tokenizer, self.cache = model, tokenizer, cache
        self._prefill_step_size = prefill_step_size
        self._spared = [*tokenizer.encode("\n"), *tokenizer.stop_ids]
        self._step = Step(model, open_context(model, tokenizer, context))
        # A lazy array would be made again in every compiled step, and cannot be used in another thread.
        mx.eval(model.state)

    def read(self, ids: list[int]) -> Reading:
        """The last token is left to the first step."""
        return Reading(self.model, ids[:-1], self.tokenizer.stop_ids, self._prefill_step_size, self.cache)

    def start(self, ids: list[int], reading: Reading, rows: list[Row], seed: int) -> Batch:
        reading.finish()
        return Batch(self._step, reading.cache, ids, rows, seed, self._spared)

    def complete(
        self,
        ids: list[int],
        sampling: Sampling,
        limit: int,
        count: int = 1,
        ignore_eos: bool = False,
        on_text: Callable[[int, str], None] | None = None,
        on_token: Callable[[int, int], None] | None = None,
    ) -> Completion:
        sampling.check_vocabulary(self.model.config.vocab_size)
        seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
        rows = {Row(sampling, limit, () if ignore_eos else self.tokenizer.stop_ids): i for i in range(count)}
        samples = [Sample() for _ in rows]
        streams = [TextStream(self.tokenizer) for _ in rows]
        pieces: list[list[str]] = [[] for _ in rows]
        with evaluation_mode(self.model):
            started, prefilled = time.perf_counter(), 0.0
            reading = self.read(ids)
            batch = self.start(ids, reading, list(rows), seed)
            while batch.rows:
                draws = batch.step()
                prefilled = prefilled or time.perf_counter()
                for row, token, finish_reason, _ in draws:
                    index, text = rows[row], ""
                    if finish_reason != "stop":
                        samples[index].tokens.append(token)
                        text = streams[index].add(token)
                        if on_token:
                            on_token(index, token)
                    if finish_reason:
                        samples[index].finish_reason = finish_reason
                        text += streams[index].finish()
                    pieces[index].append(text)
                    if text and on_text:
                        on_text(index, text)
            finished = time.perf_counter()
        for sample, parts in zip(samples, pieces, strict=True):
            sample.text = "".join(parts)
        # The first step's time is the prompt's, so its tokens count only when there are no others.
        later = sum(row.drawn - 1 for row in rows)
        rate = later / (finished - prefilled) if later else count / (finished - started)
        prompt_rate = len(ids) / (prefilled - started)
        return Completion(samples, seed, len(ids), prompt_rate, rate, mx.get_peak_memory(), reading.cached)


def open_context(
    model: LanguageModel, tokenizer: Tokenizer, context: Context, encoding: str = "utf-8"
) -> PhraseIndex | None:
    """The index of `context`, which may be one already."""
    if context is None or (isinstance(context, list | tuple) and not context):
        return None
    from ..data.context import check_lookup, load_context

    check_lookup(model.config)
    if isinstance(context, str | Path | Sequence):
        context = load_context(context, tokenizer, encoding=encoding)
    context.prepare(model.config.matches - 1, BUCKETS)  # or the first token would wait for it
    return context
