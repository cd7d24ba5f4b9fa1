"""Read a prompt in pieces, and keep the state between them for prompts that begin alike.

Rounding depends on where a text is cut. So the cuts depend only on the tokens before them, and a state is
kept only at a cut: a prompt then goes through the same arithmetic whether its beginning was cached or not.
"""

from __future__ import annotations

import copy
import hashlib
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from ..errors import UserError
from ..support import storage
from . import CACHE_BYTES

if TYPE_CHECKING:
    from ..models.triple import LanguageModel

FILE_VERSION = 1
SHORTEST_TURN = 16
MAX_SCORES = 1 << 25  # pairs of a query and a key in one piece, for each head of attention

# A cache's arrays and numbers, by their place in it.
Snapshot = dict[str, Any]


class PromptCache:
    """States of one model, whose weights must not change meanwhile. The least recently used go first."""

    def __init__(self, model: LanguageModel, max_bytes: int = CACHE_BYTES) -> None:
        if max_bytes < 0:
            raise UserError(f"prompt-cache-bytes must be 0 or more; got {max_bytes}")
        self.model, self.max_bytes, self.nbytes = model, max_bytes, 0
        self._states: OrderedDict[str, Snapshot] = OrderedDict()

    def keep(self, key: str, cache: list[Any]) -> None:
        leaves = dict(tree_flatten([part.state for part in cache]))
        # Copies, since a slice would hold on to the whole array that it was cut from.
        state = {name: leaf * 1 if _is_array(leaf) else leaf for name, leaf in leaves.items()}
        mx.eval(state)
        self._add(key, state)

    def restore(self, key: str, cache: list[Any]) -> bool:
        """Fill `cache` with the state under `key`, if there is one."""
        if key not in self._states:
            return False
        self._states.move_to_end(key)
        states = tree_unflatten([(name, copy.copy(leaf)) for name, leaf in self._states[key].items()])
        for part, state in zip(cache, states, strict=True):
            part.state = state
        return True

    def save(self, path: str | Path) -> None:
        """Write a safetensors file. With the phrase lookup it holds the end of each prompt, readable."""
        leaves = {
            f"{key}/{name}": leaf for key, state in self._states.items() for name, leaf in state.items()
        }
        arrays = {name: leaf for name, leaf in leaves.items() if _is_array(leaf)}
        others = {name: None if name in arrays else leaf for name, leaf in leaves.items()}
        notes = {"prompt_cache": FILE_VERSION, "model": _identity(self.model), "leaves": others}
        storage.write_arrays(Path(path).expanduser(), arrays, notes)

    @classmethod
    def load(cls, path: str | Path, model: LanguageModel) -> PromptCache:
        """What `save` wrote for this model. The limit grows to hold it."""
        file = Path(path).expanduser()
        if not file.is_file():
            raise UserError(f"there is no file {file}")
        arrays, notes = storage.read_arrays(file)
        if notes.get("prompt_cache") != FILE_VERSION:
            raise UserError(f"{file} is not a prompt cache that this version of mlx-triple reads")
        if notes["model"] != _identity(model):
            raise UserError(f"{file} was made by another model, or by this one with other weights")
        states: dict[str, Snapshot] = {}
        for place, leaf in notes["leaves"].items():
            key, name = place.split("/")
            states.setdefault(key, {})[name] = arrays.get(place, leaf)
        loaded = cls(model, max(CACHE_BYTES, sum(map(_size, states.values()))))
        for key, state in states.items():
            loaded._add(key, state)
        return loaded

    def _add(self, key: str, state: Snapshot) -> None:
        if key in self._states or _size(state) > self.max_bytes:
            return
        self._states[key] = state
        self.nbytes += _size(state)
        while self.nbytes > self.max_bytes:
            self.nbytes -= _size(self._states.popitem(last=False)[1])


class Reading:
    """Brings `cache` to the end of `ids`, a piece at a time. A piece ends with a turn or after `step` ids."""

    def __init__(
        self,
        model: LanguageModel,
        ids: Sequence[int],
        stop_ids: Sequence[int],
        step: int,
        kept: PromptCache | None,
    ) -> None:
        self._model, self._ids, self._kept = model, np.array(ids, np.int32), kept
        self.cache = model.make_cache()
        cuts = _cuts(self._ids, stop_ids, step, model.config.attends)
        self.cached = 0
        self._keys: dict[int, str] = {}
        if kept is not None:
            keys = dict(zip(cuts, _keys(self._ids, cuts), strict=True))
            self.cached = next((cut for cut in reversed(cuts) if kept.restore(keys[cut], self.cache)), 0)
            # A system prompt, the text before a last turn that may be changed, and all of it.
            self._keys = {cut: keys[cut] for cut in (*cuts[:1], *cuts[-2:])}
        self._position = self.cached
        self._ends = deque(sorted({end for end in (*cuts, len(ids)) if end > self.cached}))

    @property
    def done(self) -> bool:
        return not self._ends

    def finish(self) -> None:
        while self._ends:
            self.advance()

    def advance(self) -> None:
        start, self._position = self._position, self._ends.popleft()
        self._model.read(mx.array(self._ids[None, start : self._position]), self.cache)
        for part in self.cache:  # laid out as a saved state is, since rounding may depend on that too
            part.state = tree_map(lambda leaf: mx.contiguous(leaf) if _is_array(leaf) else leaf, part.state)
        mx.eval([part.state for part in self.cache])
        # MLX would keep the buffers of every length that it has met.
        mx.clear_cache()
        if self._kept is not None and self._position in self._keys:
            self._kept.keep(self._keys[self._position], self.cache)


def _cuts(ids: np.ndarray, stop_ids: Sequence[int], step: int, attends: bool) -> list[int]:
    turns = (np.flatnonzero(np.isin(ids, stop_ids)) + 1).tolist()
    cuts: list[int] = []
    start = 0
    while True:
        end = start + (min(step, max(MAX_SCORES // (start + step), SHORTEST_TURN)) if attends else step)
        if (turn := bisect_left(turns, start + SHORTEST_TURN)) < len(turns):
            end = min(end, turns[turn])
        if end > len(ids):
            return cuts
        cuts.append(start := end)


def _keys(ids: np.ndarray, cuts: list[int]) -> list[str]:
    """For each cut, a digest of the ids and the cuts before it."""
    keys = [""]
    for start, end in zip([0, *cuts], cuts, strict=False):
        keys.append(hashlib.sha256(keys[-1].encode() + ids[start:end].tobytes()).hexdigest())
    return keys[1:]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, mx.array)


def _size(state: Snapshot) -> int:
    """With an allowance for the objects around each array."""
    return sum(leaf.nbytes + 512 for leaf in state.values() if _is_array(leaf))


def _identity(model: LanguageModel) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(dict(tree_flatten(model.parameters())).items()):
        digest.update(name.encode() + np.array(weight.flatten().view(mx.uint8)).tobytes())
    return digest.hexdigest()
