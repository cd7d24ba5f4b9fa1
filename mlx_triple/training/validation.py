"""How a model is doing: its scores on the held-out text, and samples that continue a few words of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .. import generation
from ..data.batches import Batch, eval_batches
from ..data.corpus import Corpus
from ..data.tokenizer import Tokenizer
from ..evaluation import Metrics, evaluate
from ..evaluation_text import evaluate_with_context
from ..models.triple import LanguageModel
from .events import Observer
from .loop import DivergenceError, Trainer
from .process import StopRequest
from .settings import RunOptions, Settings

# The most that is scored with context, which is also the default reach of the phrase lookup.
STREAM_TOKENS = 65_536
CHAT_PROMPT = "Hello"
PROMPT_CHARACTERS = 24
TOKENS_SEARCHED = 512


class CutShort(Exception):
    """A signal came during validation."""


@dataclass
class Validator:
    trainer: Trainer
    corpus: Corpus
    options: RunOptions
    observer: Observer
    stop: StopRequest

    def check_finite(self) -> None:
        length = self.trainer.recipe.seq_len
        window = next(eval_batches(self.corpus.train.head(length + 1), 1, length))
        self._evaluate(self.trainer.model, iter([window._replace(weights=window.weights + 1)]))

    def score_sample(self) -> Metrics | None:
        """The same windows every time, so that scores compare. None if they hold only masked prompts."""
        limit = self.options.val_batches
        scores = any(batch.weights.any() for batch in self._batches(limit))
        return self._evaluate(self.trainer.model, self._batches(limit)) if scores else None

    def score_all(self, model: LanguageModel, sampled: Metrics | None) -> Metrics:
        """`sampled` is the model's score on the sample, which may have been all there is."""
        text, recipe = self.corpus.val, self.trainer.recipe
        windows = (len(text) - 1) / recipe.seq_len if text.pack else len(text.spans)
        if sampled and windows <= self.options.val_batches * recipe.batch_size:
            return sampled
        return self._evaluate(model, self._shown(self._batches(self.options.final_val_batches)))

    def score_with_context(self, model: LanguageModel) -> Metrics | None:
        """The start of the text as one stream, unless its rows stand alone."""
        text, recipe = self.corpus.val, self.trainer.recipe
        if self.corpus.tokenizer.chat or not text.pack:
            return None
        windows = (self.options.final_val_batches or STREAM_TOKENS) * recipe.batch_size
        start = text.head(min(STREAM_TOKENS, windows * recipe.seq_len) + 1)
        return evaluate_with_context(model, start, recipe.seq_len, lambda *_: self._heed_signal())

    def _heed_signal(self) -> None:
        if self.stop.signal:
            raise CutShort

    def _batches(self, limit: int | None) -> Iterator[Batch]:
        recipe = self.trainer.recipe
        for batch in eval_batches(self.corpus.val, recipe.batch_size, recipe.seq_len, limit):
            self._heed_signal()
            yield batch

    def _shown(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        tokens = 0
        for batch in batches:
            self.observer.validating(tokens)
            tokens += int(batch.weights.sum())
            yield batch

    def _evaluate(self, model: LanguageModel, batches: Iterator[Batch]) -> Metrics:
        metrics = evaluate(model, batches, self.corpus.val.byte_lengths)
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
    text = tokenizer.decode((corpus.val or corpus.train).read(0, TOKENS_SEARCHED)[0].tolist())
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
