"""Fused operations for people who build their own models."""

from . import join, lookup, norm_project  # noqa: F401  These register the remaining ops for `doctor`.
from .dispatch import backend
from .phrase import Matches, PhraseIndex, phrase_match
from .retrieve import empty_memory, topk_retrieve
from .scan import slot_scan, triple_scan

__all__ = [
    "Matches",
    "PhraseIndex",
    "backend",
    "empty_memory",
    "phrase_match",
    "slot_scan",
    "topk_retrieve",
    "triple_scan",
]
