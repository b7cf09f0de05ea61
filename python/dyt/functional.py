"""DyT as functions of tensors."""

from torch import Tensor

from dyt.ops.dispatch import apply, apply_to_sum
from dyt.ops.formula import Form

__all__ = ["add_dyt", "dyt"]

_Pair = tuple[Tensor | None, Tensor | None]


def _form(x: Tensor, outer: _Pair, inner: _Pair, first: bool, squash: str) -> Form:
    """The channels are the axes that alpha or the shift covers, or else the weight or the bias."""
    squash = "erf" if squash == "derf" else squash
    weight = outer[0]
    # The two usual calls come first, for their overhead.
    if isinstance(weight, Tensor) and weight.ndim == 1:
        return tuple(weight.shape), bool(first), squash
    if not isinstance(x, Tensor):
        return (), False, squash
    if isinstance(weight, Tensor) and weight.ndim == x.ndim == 3 and not first:
        _, tokens, channels = weight.shape
        if tokens == 1:
            return (channels,), False, squash
    shapes = [tuple(t.shape) for t in inner if isinstance(t, Tensor) and _covers(t, x, first)]
    shapes = shapes or [_channels(t.shape, x.ndim, first) for t in outer if isinstance(t, Tensor)]
    if shapes:
        return tuple(sorted(shapes, key=len)[0]), bool(first), squash
    # With nothing per channel any axis will do, and rows of one axis suit the kernel best.
    if x.is_nested:
        return (), False, squash
    if first and x.ndim > 1:
        return (x.shape[1],), True, squash
    return tuple(x.shape[-1:]), False, squash


def _covers(values: Tensor, x: Tensor, first: bool) -> bool:
    """Whether there is a value for each channel. The checks name a tensor of any other shape."""
    if values.numel() < 2 or x.is_nested:
        return False
    start = 1 if first else x.ndim - values.ndim
    return x.shape[start : start + values.ndim] == values.shape


def _channels(shape: tuple[int, ...], rank: int, first: bool) -> tuple[int, ...]:
    """A weight or a bias with the rank of x has a batch axis, and axes of 1 for the tokens."""
    if len(shape) == rank > 1:
        shape = shape[1:]
        while len(shape) > 1 and shape[-1 if first else 0] == 1:
            shape = shape[:-1] if first else shape[1:]
    return shape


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
        alpha: A tensor of one value, or of one for each channel.
        weight: A scale for each channel, with the shape of the last axes of `x`. With the shape
            (batch, 1, ..., channels), each example has its own, as in adaLN.
        bias: An offset for each channel, in either of those shapes.
        squash: "tanh", "erf" (also called "derf"), "hardtanh", "sigmoid" or "isru".
        shift: A tensor of one value, or of one for each channel.
        channels_first: Whether the channels are the axes after the batch instead. Values for each
            example then have the shape (batch, channels, 1, ...).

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
        >>> x, scale = torch.randn(2, 5, 8), torch.randn(2, 1, 8)
        >>> y = dyt.functional.dyt(x, torch.tensor(0.5), 1 + scale)
        >>> torch.allclose(y, torch.tanh(0.5 * x) * (1 + scale))
        True
    """
    form = _form(x, (weight, bias), (alpha, shift), channels_first, squash)
    return apply(x, alpha, weight, bias, shift, form)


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
        alpha: As for `dyt.functional.dyt`.
        weight: As for `dyt.functional.dyt`.
        bias: As for `dyt.functional.dyt`.
        squash: As for `dyt.functional.dyt`.
        shift: As for `dyt.functional.dyt`.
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
    form = _form(x, (weight, bias), (alpha, shift), channels_first, squash)
    return apply_to_sum(residual, x, alpha, weight, bias, shift, form)
