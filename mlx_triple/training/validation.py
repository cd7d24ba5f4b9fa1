"""How a model is doing: its scores on the held-out text, and samples that continue a few words of it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .. import generation
from ..data.batches import Batch, eval_batches
from ..data.corpus import Corpus
from ..data.stream import TokenStream
from ..data.tokenizer import Tokenizer
from ..evaluation import Metrics, evaluate
from ..models.triple import LanguageModel
from .events import Observer
from .loop import DivergenceError, Trainer
from .process import StopRequest
from .settings import RunOptions, Settings

CHAT_PROMPT = "Hello"
PROMPT_CHARACTERS = 24
TOKENS_SEARCHED = 512


class CutShort(Exception):
    """A signal came during validation."""


@dataclass
class Validator:
    trainer: Trainer
    text: TokenStream
    limit: int  # batches in the sample
    observer: Observer
    stop: StopRequest

    def check_finite(self) -> None:
        window = next(eval_batches(self.text, 1, self.trainer.recipe.seq_len))
        self._evaluate(iter([window._replace(weights=window.weights + 1)]))

    def score_sample(self) -> Metrics | None:
        """The same windows every time, so that scores compare. None if they hold only masked prompts."""
        scores = any(batch.weights.any() for batch in self._batches(self.limit))
        return self._evaluate(self._batches(self.limit)) if scores else None

    def score_all(self, sampled: Metrics | None) -> Metrics:
        more = any(itertools.islice(self._batches(None), self.limit, None))
        return sampled if sampled and not more else self._evaluate(self._batches(None))

    def _batches(self, limit: int | None) -> Iterator[Batch]:
        tokens, recipe = 0, self.trainer.recipe
        for batch in eval_batches(self.text, recipe.batch_size, recipe.seq_len, limit):
            if self.stop.signal:
                raise CutShort
            if limit is None:
                self.observer.validating(tokens)
            tokens += int(batch.weights.sum())
            yield batch

    def _evaluate(self, batches: Iterator[Batch]) -> Metrics:
        metrics = evaluate(self.trainer.model, batches, self.text.byte_lengths)
        if not math.isfinite(metrics.loss):
            raise DivergenceError("the validation loss", self.trainer.step, self.trainer.recipe)
        return metrics


def choose_prompt(settings: Settings, corpus: Corpus) -> str:
    """The user's prompt, or the start of a line of validation text, which suits a corpus in any language."""
    tokenizer, table = corpus.tokenizer, settings.model.max_positions
    if (prompt := settings.options.sample_prompt) is not None:
        generation.fit_max_tokens(settings.model, len(tokenizer.encode_prompt(prompt)), None)
        return prompt
    if tokenizer.chat:
        return CHAT_PROMPT
    text = tokenizer.decode(corpus.val.read(0, min(TOKENS_SEARCHED, len(corpus.val)))[0].tolist())
    # Held-out text may start in the middle of a word, so its first line is the last choice.
    first, *others = text.splitlines() or [""]
    for line in (*others, first):
        prompt = line.strip()[:PROMPT_CHARACTERS].rsplit(" ", 1)[0]
        readable = prompt[:1].isalpha() and prompt.isprintable() and "\ufffd" not in prompt
        if readable and (table is None or len(tokenizer.encode_prompt(prompt)) <= table // 2):
            return prompt
    return ""


def sample(model: LanguageModel, tokenizer: Tokenizer, prompt: str, options: RunOptions) -> str:
    """`prompt` and as much of a continuation as the model's position table, if it has one, has room for."""
    length, table = options.sample_tokens, model.config.max_positions
    if table is not None:
        length = min(length, table - len(tokenizer.encode_prompt(prompt)))
    if length < 1:
        return prompt
    text = generation.generate(model, tokenizer, prompt, max_tokens=length, seed=options.seed)
    return f"{prompt}\n{text}" if tokenizer.chat else prompt + text
