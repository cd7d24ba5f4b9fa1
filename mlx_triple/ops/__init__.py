"""Fused operations for people who build their own models."""
