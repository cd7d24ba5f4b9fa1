"""Benchmarks. Run each from the checkout as `python -m benchmarks.NAME`."""

# First, so that a fast BLAS is loaded before any benchmark imports MLX.
import mlx_triple  # noqa: F401
