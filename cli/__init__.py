"""The mlx-triple command."""
