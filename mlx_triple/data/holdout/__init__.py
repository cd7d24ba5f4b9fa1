"""Held-out text: choosing it, and keeping what was trained on out of it."""
