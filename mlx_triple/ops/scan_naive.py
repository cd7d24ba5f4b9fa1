"""The scans as naive float64 loops, with gradients by plain reverse-mode over the whole stored history.

It shares no algebra with the kernels or the plain path, and is itself checked against finite differences.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray


def _sigmoid(z: ndarray) -> ndarray:
    return np.exp(-np.logaddexp(0, -z))


def _outer(u: ndarray, v: ndarray) -> ndarray:
    return u[..., :, None] * v[..., None, :]


def _times(matrix: ndarray, vector: ndarray) -> ndarray:
    return (matrix @ vector[..., None])[..., 0]


def _transposed_times(matrix: ndarray, vector: ndarray) -> ndarray:
    return (vector[..., None, :] @ matrix)[..., 0, :]


def scan_loop(
    x: ndarray, bias: ndarray, state: Sequence[ndarray], mask: ndarray, slots: int | None = None
) -> tuple[list[ndarray], Callable[[Sequence[ndarray]], list[ndarray]]]:
    """Returns [y, *final state] and a function from their cotangents to [dx, dbias, *dstate]."""
    size = (x.shape[-1] - bias.shape[-1]) // 4
    live = mask[:, :, None, None]
    x = np.where(live, x, 0.0).swapaxes(0, 1)
    live = live.swapaxes(0, 1)
    vectors, logits = np.tanh(x[..., : 4 * size]), x[..., 4 * size :] + bias
    a, b, l, r = np.split(vectors, 4, axis=-1)
    keep = np.where(live, _sigmoid(logits[..., :2]), 1.0)
    take = np.where(live, _sigmoid(-logits[..., :2]), 0.0)
    lam, gamma, lam_take, gamma_take = keep[..., :1], keep[..., 1:, None], take[..., :1], take[..., 1:, None]
    if slots:
        g = np.exp(logits[..., 2:] - np.logaddexp.reduce(logits[..., 2:], axis=-1, keepdims=True))

    def written(t: int, s: ndarray) -> list[ndarray]:
        return [_outer(g[t], s), _outer(g[t], b[t])] if slots else [_outer(s, b[t])]

    history, y = [list(state)], []
    for t in range(len(x)):
        s, *memories = history[-1]
        memories = [gamma[t] * m + gamma_take[t] * w for m, w in zip(memories, written(t, s), strict=True)]
        history.append([lam[t] * s + lam_take[t] * a[t], *memories])
        if slots:
            y.append(_times(memories[0], l[t]) * _times(memories[1], r[t]))
        else:
            y.append(r[t] * _transposed_times(memories[0], l[t]))

    def backward(cotangents: Sequence[ndarray]) -> list[ndarray]:
        dy, ds, *dmemories = cotangents
        dy = dy.swapaxes(0, 1) * live
        dvectors, dlogits = np.zeros_like(vectors), np.zeros_like(logits)
        da, db, dl, dr = np.split(dvectors, 4, axis=-1)
        for t in reversed(range(len(x))):
            (s, *before), (_, *after) = history[t], history[t + 1]
            if slots:
                dp, dq = dy[t] * _times(after[1], r[t]), dy[t] * _times(after[0], l[t])
                dl[t], dr[t] = _transposed_times(after[0], dp), _transposed_times(after[1], dq)
                dmemories = [dmemories[0] + _outer(dp, l[t]), dmemories[1] + _outer(dq, r[t])]
                dleft, dright = (gamma_take[t] * d for d in dmemories)
                dkey, db[t] = _transposed_times(dleft, g[t]), _transposed_times(dright, g[t])
                dg = _times(dleft, s) + _times(dright, b[t])
                dlogits[t, ..., 2:] = g[t] * (dg - (g[t] * dg).sum(-1, keepdims=True))
            else:
                dl[t], dr[t] = _times(after[0], dy[t] * r[t]), dy[t] * _transposed_times(after[0], l[t])
                dmemories = [dmemories[0] + _outer(l[t], dy[t] * r[t])]
                dwritten = gamma_take[t] * dmemories[0]
                dkey, db[t] = _times(dwritten, b[t]), _transposed_times(dwritten, s)
            for d, old, new in zip(dmemories, before, written(t, s), strict=True):
                dlogits[t, ..., 1] += (d * (old - new)).sum((-2, -1))
            dlogits[t, ..., 0] = (ds * (s - a[t])).sum(-1)
            da[t] = lam_take[t] * ds
            ds, dmemories = lam[t] * ds + dkey, [gamma[t] * d for d in dmemories]
        dlogits[..., :2] *= keep * take
        dx = np.concatenate([dvectors * (1 - vectors**2), dlogits], axis=-1)
        return [dx.swapaxes(0, 1), dlogits.sum((0, 1)), ds, *dmemories]

    return [(np.stack(y) * live).swapaxes(0, 1), *history[-1]], backward
