"""From files to batches: sources, tokenizers, the token store and synthetic tasks."""
