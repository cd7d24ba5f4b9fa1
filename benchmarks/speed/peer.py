"""The dense scan composed from flash-linear-attention, which needs PyTorch and an NVIDIA GPU.

`chunk_hgrn` gives the running state s. The pair memory is then scalar-gated linear attention with query l,
key s of the step before and value (1 - γ) b, which is `chunk_simple_gla`.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_triple.ops import launch
from mlx_triple.support.timing import Job

# Relative to the largest value. Both sides may work in bfloat16; a wrong composition is off by far more.
TOLERANCE = 0.05


class PeerUnavailable(Exception):
    pass


@functools.cache
def _scan() -> Callable[..., Any]:
    import torch
    from fla.ops.hgrn import chunk_hgrn
    from fla.ops.simple_gla import chunk_simple_gla
    from torch.nn.functional import logsigmoid, pad

    # The elementwise work is compiled, as ours is fused.
    @torch.compile(dynamic=True)
    def activate(x: Any, gate_bias: Any) -> tuple[Any, ...]:
        a, b, l, r = torch.tanh(x[..., :-2]).chunk(4, dim=-1)
        logits = x[..., -2:].float() + gate_bias
        keep, write = logsigmoid(logits), torch.sigmoid(-logits).to(x.dtype)
        state_input, state_gate = (write[..., :1] * a).flatten(2), keep[..., :1].expand(a.shape).flatten(2)
        return state_input, state_gate, write[..., 1:] * b, keep[..., 1].contiguous(), l.contiguous(), r

    def scan(x: Any, gate_bias: Any) -> Any:
        state_input, state_gate, value, gate, l, r = activate(x, gate_bias)
        s, _ = chunk_hgrn(state_input, state_gate)
        before = pad(s[:, :-1], (0, 0, 1, 0)).to(l.dtype).view(l.shape)
        return r * chunk_simple_gla(l, before, value, g=gate, scale=1.0)[0]

    return scan


def make_job(inputs: Callable[[], list[mx.array]], ours: Callable[..., mx.array], backward: bool) -> Job:
    """The peer's job on the same inputs, once its result has agreed with ours."""
    if launch.platform() != "cuda" or not importlib.util.find_spec("fla"):
        raise PeerUnavailable(
            "flash-linear-attention was not timed: it needs to be installed, and an NVIDIA GPU"
        )
    import torch

    arrays = inputs()
    dtype = torch.bfloat16 if arrays[0].dtype == mx.bfloat16 else torch.float32
    expected = np.array(ours(*arrays).astype(mx.float32))

    def job(count: int) -> None:
        for _ in range(count):
            result = _scan()(*tensors)
            if backward:
                torch.autograd.grad(result, tensors, cotangent)
            torch.cuda.synchronize()

    try:
        tensors = [torch.from_numpy(np.array(x.astype(mx.float32))).to("cuda", dtype) for x in arrays]
        result = _scan()(*(tensor.requires_grad_(backward) for tensor in tensors)).detach()
        cotangent = torch.randn_like(result)
        job(1)
    except Exception as failure:
        raise PeerUnavailable(f"flash-linear-attention failed: {type(failure).__name__}") from failure
    error = np.abs(result.float().cpu().numpy() - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE:
        raise PeerUnavailable(f"flash-linear-attention was not timed where its result is off by {error:.2g}")
    return job
