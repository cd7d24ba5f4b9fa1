"""The layer's small ops as their definitions read, in float64."""

import numpy as np
from numpy import ndarray

Maybe = ndarray | None


def norm_conv(x: ndarray, gain: ndarray, taps: Maybe, history: Maybe, mask: Maybe) -> tuple[ndarray, Maybe]:
    """The result and the new history."""
    u = gain * x / np.sqrt((x * x).mean(axis=2, keepdims=True) + 1e-5)
    if taps is None:
        return u, None
    batch, tokens, width = x.shape
    out = np.zeros_like(u)
    history = np.zeros((batch, len(taps) - 1, width)) if history is None else history.copy()
    for b in range(batch):
        seen = list(history[b].copy())
        for t in range(tokens):
            live = mask is None or mask[b, t]
            seen.append(u[b, t] if live else np.zeros(width))
            out[b, t] = (taps * seen[-len(taps) :]).sum(axis=0)
            if live:
                history[b] = np.array(seen)[t + 1 :]
    return out, history


def swiglu(x: ndarray, up: ndarray, gate: ndarray) -> ndarray:
    z = x @ gate.T
    return (x @ up.T) * z * np.exp(-np.logaddexp(0, -z))


def norm_project(
    x: ndarray, gain: ndarray, taps: Maybe, history: Maybe, matrix: ndarray, gate: Maybe
) -> tuple[ndarray, Maybe]:
    u, history = norm_conv(x, gain, taps, history, None)
    return u @ matrix.T if gate is None else swiglu(u, matrix, gate), history
