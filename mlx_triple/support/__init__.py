"""Small helpers that know nothing of models: files, settings, plots, timing and the BLAS."""
