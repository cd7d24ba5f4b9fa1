"""Fused operations for people who build their own models."""

from . import join, norm_project  # noqa: F401  These register the remaining ops for `doctor`.
from .dispatch import backend
from .retrieve import empty_memory, topk_retrieve
from .scan import slot_scan, triple_scan

__all__ = ["backend", "empty_memory", "slot_scan", "topk_retrieve", "triple_scan"]
