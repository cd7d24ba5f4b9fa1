"""Models whose text is worth comparing, and mlx-lm's commands run in this process."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

import mlx_triple
from mlx_triple.data.tokenizer import load_tokenizer
from mlx_triple.models.attention import Attention
from mlx_triple.models.config import make_config
from mlx_triple.models.triple import LanguageModel

# Any English will do, and this needs no corpus.
TEXT = Path(importlib.import_module("argparse").__file__).read_text()[:30_000]
TABLE = 192


def lively_model(arch, tokenizer, seed=0):
    """A tiny model with large random weights, so that each greedy token depends on the whole prompt.

    It keeps to tokens that are whole characters, because decoders differ in how they show the others.
    """
    mx.random.seed(seed)
    shape = {"d_model": 32, "layers": 2, "heads": 2, "state_dim": 8, "max_positions": TABLE}
    model = mlx_triple.build_model(arch, vocab_size=tokenizer.vocab_size, **shape)
    model.update(tree_map(lambda w: w + mx.random.normal(w.shape, scale=0.4), model.parameters()))
    pieces = map(tokenizer.token_bytes, range(tokenizer.vocab_size))
    whole = [piece != b"" and piece.decode(errors="ignore").encode() == piece for piece in pieces]
    scales = np.array(whole, np.float32)
    # Without biases, a BOS of zeros would make every logit after an empty prompt zero.
    scales[tokenizer.bos_id] = 0.01
    model.embed.weight *= mx.array(scales)[:, None]
    return model


class Scripted(LanguageModel):
    """Says `script` after any prompt that does not end in one of its tokens, and then ends the text."""

    def __init__(self, script, tokenizer=None):
        tokenizer = tokenizer or load_tokenizer("byte")
        size, script = tokenizer.vocab_size, list(script)
        assert len(set(script)) == len(script)
        super().__init__(
            make_config("transformer-modern", vocab_size=size, d_model=8, layers=1, heads=1), Attention
        )
        self._following = np.full(size, script[0])
        self._following[script] = [*script[1:], tokenizer.eos_id]

    def predict(self, tokens, cache, matches):
        chosen = mx.array(self._following)[tokens][..., None] == mx.arange(self.config.vocab_size)
        logits = super().predict(tokens, cache, matches).logits() + 100 * chosen
        return SimpleNamespace(logits=lambda temp=1.0: logits)


def mlx_lm_command(name, *args):
    """What the `mlx_lm.NAME` script does with these arguments."""
    with mock.patch.object(sys, "argv", [f"mlx_lm.{name}", *map(str, args)]):
        importlib.import_module(f"mlx_lm.{name}").main()
