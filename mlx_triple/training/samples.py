"""The samples that show how a run is doing."""

from .. import generation
from ..data.corpus import Corpus
from ..data.tokenizer import Tokenizer
from ..models.triple import LanguageModel
from .settings import RunOptions, Settings

CHAT_PROMPT = "Hello"
PROMPT_CHARACTERS = 24
TOKENS_SEARCHED = 512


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
