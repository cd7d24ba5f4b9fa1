"""The decoding cache: a flat list of mlx-lm's stock caches, which the modules read by name.

A model's `layout()` names the slots of each of its stateful modules, in order, such as ("s", "P", "conv").
Those of one module share an `ArraysCache`, batch first, where zeros or None mean a fresh text. The name "kv"
stands for a `KVCache`, which follows it. Users save these lists, so a released layout never changes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from ..ops.norm import with_history

Slots = tuple[str, ...]
KV = "kv"


def make_cache(layout: Sequence[Slots]) -> list[Any]:
    from mlx_lm.models.cache import ArraysCache, KVCache

    caches: list[Any] = []
    for slots in layout:
        if arrays := len(slots) - (KV in slots):
            caches.append(ArraysCache(arrays))
        if KV in slots:
            caches.append(KVCache())
    return caches


def open_cache(layout: Sequence[Slots], cache: Sequence[Any] | None, time: int) -> list["State"]:
    """Each module's state, for one call on `time` tokens."""
    caches = iter(cache or ())
    return [State(slots, caches, time) for slots in layout]


class State:
    """One module's slots. Without a cache it is not `kept`: every slot reads None and forgets its value."""

    def __init__(self, slots: Slots, caches: Iterator[Any], time: int) -> None:
        self._names = [name for name in slots if name != KV]
        self.arrays = next(caches, None) if self._names else None
        self.kv = next(caches, None) if KV in slots else None
        self.kept = self.arrays is not None
        self.mask: mx.array | None = None  # (B, T), False on padding
        if self.arrays is not None:
            self.mask = self.arrays.make_mask(time)
            self.arrays.advance(time)

    @classmethod
    def holding(cls, slots: Slots, **values: mx.array | None) -> "State":
        """Slots that are kept without a cache, for a text that is read in pieces within one call."""
        state = cls(slots, iter(()), 0)
        state.arrays, state.kept = [values.get(name) for name in slots], True
        return state

    def __getitem__(self, name: str) -> Any:
        return None if self.arrays is None else self.arrays[self._names.index(name)]

    def __setitem__(self, name: str, value: mx.array | None) -> None:
        if self.arrays is not None:
            self.arrays[self._names.index(name)] = value

    def read(self, names: Slots) -> list[mx.array] | None:
        """Several slots that are written together, or None while they are fresh."""
        return None if self[names[0]] is None else [self[name] for name in names]

    def write(self, names: Slots, values: Sequence[mx.array]) -> None:
        for name, value in zip(names, values, strict=True):
            self[name] = value

    def with_history(self, name: str, x: mx.array, steps: int) -> mx.array:
        """`x` (B, T, F) behind the `steps` positions before it, which are zero at the start of a text.

        The slot supplies them, and then keeps each row's last ones that are not padding.
        """
        joined, self[name] = with_history(x, steps, self[name], self.mask)
        return joined


NO_STATE = State((), iter(()), 0)
