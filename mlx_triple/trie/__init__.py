"""Corpus-trie statistics, and the loss weights and routing that follow from them."""
