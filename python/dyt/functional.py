"""DyT as functions of tensors."""

from torch import Tensor

from dyt.ops.dispatch import apply, apply_to_sum
from dyt.ops.formula import Form

__all__ = ["add_dyt", "dyt"]


def _form(weight: Tensor | None, bias: Tensor | None, x: Tensor, first: bool, squash: str) -> Form:
    for values in (weight, bias):
        if isinstance(values, Tensor):
            return tuple(values.shape), bool(first), squash
    # With nothing per channel any axis will do, and rows of one axis suit the kernel best.
    if not isinstance(x, Tensor) or x.is_nested:
        return (), False, squash
    if first and x.dim() > 1:
        return (x.shape[1],), True, squash
    return tuple(x.shape[-1:]), False, squash


def dyt(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    squash: str = "tanh",
    shift: Tensor | None = None,
    channels_first: bool = False,
) -> Tensor:
    """Apply Dynamic Tanh, `weight * squash(alpha * x + shift) + bias`, to a tensor.

    Args:
        x: The input, in float32, bfloat16, float16 or float64.
        alpha: A tensor of one value.
        weight: A scale for each channel. Its shape is that of the last axes of `x`.
        bias: An offset for each channel, of the same shape.
        squash: "tanh", "erf", "hardtanh", "sigmoid" or "isru".
        shift: A tensor of one value.
        channels_first: Whether `weight` and `bias` match the axes after the batch instead.

    Returns:
        A new tensor with the shape and the dtype of `x`.

    Raises:
        TypeError: An argument is no tensor, or the dtypes do not mix.
        ValueError: A shape or a device does not match, or the squash is unknown.
        RuntimeError: A tensor's storage was released.

    Examples:
        >>> import torch, dyt
        >>> dyt.functional.dyt(torch.tensor([0.0, 2.0]), alpha=torch.tensor(0.5))
        tensor([0.0000, 0.7616])
    """
    return apply(x, alpha, weight, bias, shift, _form(weight, bias, x, channels_first, squash))


def add_dyt(
    x: Tensor,
    residual: Tensor,
    alpha: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    squash: str = "tanh",
    shift: Tensor | None = None,
    channels_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Add a residual and apply Dynamic Tanh to the sum, in one pass over memory.

    Args:
        x: The input, in float32, bfloat16, float16 or float64.
        residual: A tensor with the shape of `x`.
        alpha: A tensor of one value.
        weight: As for `dyt.functional.dyt`.
        bias: As for `dyt.functional.dyt`.
        squash: As for `dyt.functional.dyt`.
        shift: A tensor of one value.
        channels_first: As for `dyt.functional.dyt`.

    Returns:
        `(dyt(x + residual, ...), x + residual)`.

    Raises:
        TypeError: As for `dyt.functional.dyt`.
        ValueError: The same, or `residual` has another shape or device than `x`.
        RuntimeError: As for `dyt.functional.dyt`.

    Examples:
        >>> import torch, dyt
        >>> x = torch.tensor([0.0, 1.0])
        >>> dyt.functional.add_dyt(x, x, alpha=torch.tensor(0.5))
        (tensor([0.0000, 0.7616]), tensor([0., 2.]))
    """
    form = _form(weight, bias, x, channels_first, squash)
    return apply_to_sum(residual, x, alpha, weight, bias, shift, form)
