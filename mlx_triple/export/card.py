"""The model card. It takes numbers from the run, and no text: a path or a sample could be private."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import runs
from ..models.cost import parameters_of
from ..support import storage
from ..training.metrics import read_metrics

if TYPE_CHECKING:
    from ..data.tokenizer import Tokenizer
    from ..models.config import ModelConfig

_SCORES = {
    "full_val_loss": "Held-out loss, nats a scored token, each window or chat from empty state",
    "full_val_bits_per_byte": "The same in bits per byte",
    "full_val_loss_with_context": "Held-out loss, nats a token, with context",
}

_TEMPLATE = """---
library_name: mlx
pipeline_tag: text-generation
tags: [mlx, mlx-triple]
---

# {name}

A small `{arch}` language model, trained with mlx-triple. {purpose}

```sh
pip install mlx-lm  # on Linux: pip install "mlx-lm[cpu]"
mlx_lm.generate --model {argument} --trust-remote-code --prompt "Hello" --temp 0.8
```

`--trust-remote-code` runs `{model_file}`, which holds the model's source and its kernels.
With mlx-triple installed, `mlx-triple {command} {argument}` runs no code from this folder.

| | |
|---|---:|
{table}

A model of this size makes things up, and may repeat the text that it was trained on.
"""


def model_card(run: Path, name: str, config: ModelConfig, tokenizer: Tokenizer) -> str:
    length = runs.read_config(run).get("seq_len")
    facts = {
        "Parameters": parameters_of(config),
        "Layers": config.layers,
        "Width": config.d_model,
        "Vocabulary": config.vocab_size,
        "Tokens that the phrase lookup remembers": config.history if config.phrase_lookup else None,
        "Longest text, in tokens": config.max_positions,
        "Training window, in tokens": length,
        **_training(run),
    }
    rows = [
        f"| {label} | {value:{',' if isinstance(value, int) else '.4f'}} |"
        for label, value in facts.items()
        if isinstance(value, int | float)
    ]
    return _TEMPLATE.format(
        name=name,
        argument=shlex.quote(name),
        arch=config.arch,
        purpose="It was trained on chats." if tokenizer.chat else "It continues text, and never saw chats.",
        command="chat" if tokenizer.chat else "generate",
        model_file=runs.MODEL_FILE,
        table="\n".join(rows),
    )


def _training(run: Path) -> dict[str, Any]:
    """The figures of the step whose weights the folder holds. A converted or fused model has none."""
    step = storage.read_arrays(run / runs.WEIGHTS)[1].get("step") if (run / runs.WEIGHTS).is_file() else None
    rows = read_metrics(run) if step is not None and (run / "metrics.jsonl").is_file() else []
    own = next((row for row in rows if row["step"] == step), {})
    final = rows[-1] if rows and rows[-1].get("best_step", rows[-1]["step"]) == step else {}
    scores = {label: final[key] for key, label in _SCORES.items() if key in final}
    return {
        "Training steps, in its last run": step,
        "Tokens read in those steps": own.get("tokens"),
        **(scores or {"Loss on a sample of held-out windows, nats a token": own.get("val_loss")}),
    }
