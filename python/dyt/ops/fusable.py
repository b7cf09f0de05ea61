"""tanh in plain arithmetic, for torch.compile on the CPU.

Inductor's own tanh takes several times as long, and a call of the kernel could not fuse with the
operations round it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def _fit(is_coarse: bool) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    """The limit, P and Q of u * P(u^2) / Q(u^2), from `minimax` in tools/coefficients.py.

    Q's leading 1 is left out. With dynamic shapes, Dynamo would make inputs of global numbers.
    """
    if is_coarse:
        return 5.25, (0.0516487032, 8.04772840, 78.9045772), (34.3272517, 78.9045772)
    p = (0.0171949371, 26.4721590, 4482.94233, 171474.383, 1281186.43)
    return 9.0, p, (421.655724, 33170.4714, 598536.375, 1281186.43)


def _value(u: Tensor, is_coarse: bool = False) -> Tensor:
    limit, ps, qs = _fit(is_coarse)
    # Inductor's clamp takes more instructions than its where, which also keeps a NaN.
    square = torch.where(u * u > limit**2, limit**2, u * u)
    p, q = ps[0] * square + ps[1], square + qs[0]
    for above, below in zip(ps[2:], qs[1:], strict=True):
        p, q = p * square + above, q * square + below
    t = u * p / q
    return torch.where(t > 1, 1.0, torch.where(t < -1, -1.0, t))


class _WithSlope(torch.autograd.Function):
    """Gives t = tanh(u) its gradient, in fewer operations than autograd would find for `_value`."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, t: Tensor) -> Tensor:
        result = t.clone()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, dt: Tensor) -> tuple[Tensor, None]:
        t: Tensor = ctx.saved_tensors[0]
        return dt * (1 - t * t), None


def fusable_tanh(u: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a float32 tensor, for a result that will be rounded to `dtype`."""
    if not u.requires_grad:
        return _value(u, is_coarse=dtype == torch.bfloat16)
    # Left to choose, Inductor saves t: in float32, and often in a layout that backward must undo.
    # torch 2.10 ignores a checkpoint around a Function, so this one comes before it.
    t = checkpoint(lambda u: _value(u.detach()), u, use_reentrant=False, preserve_rng_state=False)
    result: Tensor = _WithSlope.apply(u, t)
    return result
