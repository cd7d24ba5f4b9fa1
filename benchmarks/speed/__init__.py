"""The speed benchmark: `python -m benchmarks.speed`. docs/performance.md describes it."""

# Importing the package first loads a fast BLAS on Linux.
import mlx_triple  # noqa: F401
