"""What a model or a machine can do: `doctor`, `info` and `recall`."""
