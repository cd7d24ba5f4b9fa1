"""What a model or a machine can do: `compare`, `inspect`, `recall`, `info` and `doctor`."""
