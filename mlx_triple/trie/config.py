"""The settings of trie-weighted training and of depth routing."""

import dataclasses
from typing import Any, Literal

from ..errors import UserError
from ..models.config import ModelConfig
from ..support.fields import check_fields

ASSUMED_BITS_PER_BYTE = 2.0
DEFAULT_DEPTH = 32
MAX_DEPTH = 4096
DEFAULT_SUPER_EPOCHS = 3
MICRO_BATCH_TOKENS = 4096
TRIE_RECIPE = {"optimizer": "rmsprop", "beta2": 0.999, "learning_rate": 3e-3, "schedule": "cosine"}


def check_depth(depth: int) -> None:
    if not 1 <= depth <= MAX_DEPTH:
        raise UserError(f"the trie's depth must be from 1 to {MAX_DEPTH}, not {depth}")


def _option(default: Any, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True)
class TrieConfig:
    """The defaults are plain window training with no routing. docs/trie.md defines each value."""

    objective: Literal["windows", "trie"] = _option(
        "windows", "trie: one loss term for each node of the corpus trie."
    )
    depth: int | None = _option(None, f"Depth of the trie, and so the context: {DEFAULT_DEPTH} unless given.")
    mass_weight: Literal["off", "log", "sqrt", "linear"] = _option(
        "off", "How a node's count weighs its loss."
    )
    entropy_weight: float = _option(0.0, "λ in a node's weight 1 + λ·entropy/ln(vocabulary).")
    joint_mass: Literal["off", "exact", "aggregate"] = _option(
        "off", "Multiply a node's count by that of the rest of its windows."
    )
    group_prefix: int = _option(1, "A step takes all windows that share this many first tokens.")
    super_epochs: int | None = _option(
        None, f"Passes over the whole trie: {DEFAULT_SUPER_EPOCHS} unless this or --iters is given."
    )
    warmup_super_epochs: float | None = _option(None, "Length of the warm-up: 1 unless --warmup is given.")
    subtree_dropout: float = _option(0.0, "Chance of skipping a first token's windows in a super-epoch.")
    decision_buffer: int | None = _option(
        None, "Train on decisions only: cut each window this many tokens after it becomes unique."
    )
    routing: Literal["off", "static", "per-leaf", "soft", "per-layer"] = _option(
        "off", "Let shallow positions train the key weights and deep ones the value weights."
    )
    routing_depth: str | None = _option(None, "The last depth that trains keys; for per-layer, a list: 7,11.")
    routing_sharpness: float | None = _option(
        None, "α in the keys' share σ(α·(threshold − depth)): 1 for soft routing unless given."
    )

    def __post_init__(self) -> None:
        if isinstance(self.routing_depth, int | list | tuple):
            # A settings file or a Python caller naturally gives 11 or [7, 11].
            object.__setattr__(self, "routing_depth", str(self.routing_depth).strip("[](),").replace(" ", ""))
        zeros = (
            "entropy_weight",
            "group_prefix",
            "warmup_super_epochs",
            "subtree_dropout",
            "decision_buffer",
        )
        check_fields(self, may_be_zero=zeros)
        self._check_objective()
        self._check_routing()

    @property
    def thresholds(self) -> tuple[int, ...]:
        """The depths in `routing_depth`."""
        if self.routing_depth is None:
            return ()
        parts = self.routing_depth.replace(",", " ").split()
        if not parts or not all(part.isdecimal() for part in parts):
            raise UserError(
                f"--routing-depth takes whole numbers, separated by commas, not {self.routing_depth!r}"
            )
        return tuple(map(int, parts))

    def check_model(self, model: ModelConfig) -> None:
        """Refuse routing that `model` cannot follow."""
        if self.routing != "off" and not model.has_keys_and_values:
            raise UserError(
                f"--routing divides gradients between keys and values, and {model.arch} has neither: "
                "choose an architecture with attention or retrieval, such as transformer or gated-hybrid"
            )
        if self.routing == "per-layer" and len(self.thresholds) != model.layers:
            raise UserError(
                f"--routing per-layer needs a --routing-depth for each of the {model.layers} layers, "
                f"not {len(self.thresholds)}"
            )

    def check_context(self, seq_len: int) -> None:
        """Refuse routing under which no position would ever train the value weights."""
        if self.thresholds and min(self.thresholds) >= seq_len:
            raise UserError(
                f"--routing-depth {self.routing_depth} is not below the context of {seq_len}, "
                "so the value weights would never train"
            )

    def _check_objective(self) -> None:
        if self.objective != "trie":
            for field in dataclasses.fields(self):
                if not field.name.startswith("routing") and getattr(self, field.name) != field.default:
                    raise UserError(f"--{field.name.replace('_', '-')} needs --objective trie")
        if self.depth is not None:
            check_depth(self.depth)
            if self.group_prefix > self.depth:
                raise UserError(f"--group-prefix {self.group_prefix} exceeds the depth, {self.depth}")
        if self.joint_mass != "off" and self.mass_weight == "off":
            raise UserError("--joint-mass changes the mass, so it needs --mass-weight log, sqrt or linear")
        if self.subtree_dropout >= 1:
            raise UserError(f"--subtree-dropout must be below 1, not {self.subtree_dropout}")
        if self.subtree_dropout and self.group_prefix == 0:
            raise UserError("--subtree-dropout skips first tokens, so it needs --group-prefix 1 or more")

    def _check_routing(self) -> None:
        count = len(self.thresholds)
        if self.routing in ("off", "per-leaf") and count:
            raise UserError("--routing-depth needs --routing static, soft or per-layer")
        if self.routing in ("static", "soft") and count != 1:
            raise UserError(f"--routing {self.routing} needs one --routing-depth, such as 11")
        if self.routing in ("off", "static") and self.routing_sharpness is not None:
            raise UserError("--routing-sharpness needs --routing soft, per-leaf or per-layer")


def resolve(config: TrieConfig, overrides: dict[str, Any]) -> tuple[TrieConfig, dict[str, Any]]:
    """Settle a new run's depth and length, and put the trie's recipe under the user's own choices.

    `overrides` are the arguments of `make_recipe`, with None for a setting that was not given.
    """
    if config.objective != "trie":
        return config, overrides
    given = {name: value for name, value in overrides.items() if value is not None}
    depth = config.depth or given.get("seq_len", DEFAULT_DEPTH)
    if given.get("seq_len", depth) != depth:
        raise UserError(
            f"--depth {depth} is the context of trie training, so --seq-len cannot differ from it"
        )
    settled: dict[str, Any] = {"depth": depth}
    for steps, epochs, default in [
        ("iters", "super_epochs", DEFAULT_SUPER_EPOCHS),
        ("warmup", "warmup_super_epochs", 1),
    ]:
        if getattr(config, epochs) is None:
            settled[epochs] = None if steps in given else default
        elif steps in given:
            raise UserError(
                f"--{steps} and --{epochs.replace('_', '-')} set the same length: give one of them"
            )
    config = dataclasses.replace(config, **settled)
    return config, {**TRIE_RECIPE, "batch_size": MICRO_BATCH_TOKENS // depth, **given, "seq_len": depth}
