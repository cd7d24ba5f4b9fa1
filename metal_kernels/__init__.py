"""The Metal texts, their headers and the CUDA prelude."""
