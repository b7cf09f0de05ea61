"""The layer as plain torch operations, for everything that the C++ kernel cannot serve."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

from dyt.common.torch_internals import is_exporting, is_in_forward_mode, is_transformed
from dyt.ops.fusable import fusable_tanh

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
