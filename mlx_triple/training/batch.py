"""What a source of one's own gives the training loop. Text, recall tasks and the trie give the same."""

from ..data.batches import Batch, BatchSource, Step

__all__ = ["Batch", "BatchSource", "Step"]
