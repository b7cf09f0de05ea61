"""The layer as plain torch operations, for everything that the C++ kernel cannot serve."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dyt.common.torch_internals import is_exporting, is_in_forward_mode, is_transformed

# (normalized_shape, channels_first, squash)
Form = tuple[tuple[int, ...], bool, str]

# Takes the formula's place, and its arguments, while dyt.onnx traces a model for its operators.
stand_in: ContextVar[Callable[..., Tensor] | None] = ContextVar("stand_in", default=None)

_FAR = 2.0**30  # isru is exactly 1 from here on, and a larger square could overflow


def _isru(u: Tensor) -> Tensor:
    u = u.clamp(-_FAR, _FAR)
    return u / torch.sqrt(1 + u * u)


SQUASHES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "erf": torch.erf,
    "hardtanh": torch.nn.functional.hardtanh,
    "sigmoid": torch.sigmoid,
    "isru": _isru,
}


def _is_for_inductor(u: Tensor) -> bool:
    """Whether it is being compiled for the CPU, with no exporter or transform that knows tanh."""
    if not torch.compiler.is_dynamo_compiling() or type(u) is not Tensor or u.is_nested:
        return False
    is_plain = not (is_exporting() or is_transformed() or is_in_forward_mode())
    return is_plain and u.is_cpu and u.dtype == torch.float32


def _broadcast(values: Tensor, x: Tensor, channels_first: bool) -> Tensor:
    """A parameter in the dtype of x, with axes that line up with those of x."""
    values = values.to(x.dtype)
    return values[(..., *[None] * (x.dim() - 1 - values.dim()))] if channels_first else values


def squash_input(x: Tensor, alpha: Tensor, shift: Tensor | None, channels_first: bool) -> Tensor:
    """Returns `alpha * x + shift`, in float32 or wider."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))

    def operand(values: Tensor) -> Tensor:
        if values.numel() == 1:
            return values.to(x.dtype).reshape(())
        return _broadcast(values, x, channels_first)

    return x * operand(alpha) if shift is None else x * operand(alpha) + operand(shift)


def formula(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
) -> Tensor:
    """Like the kernel, this computes in float32 or wider, and rounds once to the dtype of x."""
    # Dynamo cannot read a context variable.
    if not torch.compiler.is_dynamo_compiling() and (other := stand_in.get()):
        return other(x, alpha, weight, bias, shift, form)
    _, channels_first, squash = form
    u = squash_input(x, alpha, shift, channels_first)
    y = (
        fusable_tanh(u, x.dtype)
        if squash == "tanh" and _is_for_inductor(u)
        else SQUASHES[squash](u)
    )
    if weight is not None:
        y = y * _broadcast(weight, u, channels_first)
    if bias is not None:
        y = y + _broadcast(bias, u, channels_first)
    # Callers of LayerNorm count on being able to view its output.
    return y.to(x.dtype) if channels_first else y.to(x.dtype).contiguous()


def _tanh_coefficients(is_coarse: bool) -> tuple[float, tuple[float, ...], tuple[float, ...]]:
    """The limit, P and Q of u * P(u^2) / Q(u^2), from `minimax` in tools/coefficients.py.

    Q's leading 1 is left out. With dynamic shapes, Dynamo would make inputs of global numbers.
    """
    if is_coarse:
        return 5.25, (0.0516487032, 8.04772840, 78.9045772), (34.3272517, 78.9045772)
    p = (0.0171949371, 26.4721590, 4482.94233, 171474.383, 1281186.43)
    return 9.0, p, (421.655724, 33170.4714, 598536.375, 1281186.43)


def _rational_tanh(u: Tensor, is_coarse: bool = False) -> Tensor:
    limit, ps, qs = _tanh_coefficients(is_coarse)
    # Inductor's clamp takes more instructions than its where, which also keeps a NaN.
    square = torch.where(u * u > limit**2, limit**2, u * u)
    p, q = ps[0] * square + ps[1], square + qs[0]
    for above, below in zip(ps[2:], qs[1:], strict=True):
        p, q = p * square + above, q * square + below
    t = u * p / q
    return torch.where(t > 1, 1.0, torch.where(t < -1, -1.0, t))


class _WithSlope(torch.autograd.Function):
    """Gives t = tanh(u) its gradient, in fewer operations than autograd would find."""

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
    """tanh of a float32 tensor in plain arithmetic, for a result that is rounded to `dtype`.

    Inductor's own tanh takes several times as long on the CPU, and a call of the kernel could not
    fuse with the operations round it.
    """
    if not u.requires_grad:
        return _rational_tanh(u, is_coarse=dtype == torch.bfloat16)
    # Left to choose, Inductor saves t: in float32, and often in a layout that backward must undo.
    # torch 2.10 ignores a checkpoint around a Function, so this one comes before it.
    t = checkpoint(
        lambda u: _rational_tanh(u.detach()), u, use_reentrant=False, preserve_rng_state=False
    )
    result: Tensor = _WithSlope.apply(u, t)
    return result
