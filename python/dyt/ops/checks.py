"""Errors for arguments that no path can take."""

import torch
from torch import Tensor

from dyt.common.dtypes import HALF_DTYPES, mixes
from dyt.common.torch_internals import has_storage
from dyt.ops.formula import SQUASHES, Form

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)


def check_storage(name: str, value: Tensor) -> None:
    """Plain torch operations crash on a tensor whose storage was released."""
    if (
        type(value) in PLAIN_TYPES
        and not torch.compiler.is_dynamo_compiling()
        and has_storage(value)
        and value.untyped_storage().nbytes() == 0
        and value.numel() > 0
    ):
        raise RuntimeError(
            f"{name} has the shape {tuple(value.shape)}, but its storage was released, as sharding "
            "and offloading do; gather or reload it first"
        )


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {type(value).__name__}")
    check_storage(name, value)


def checked_squash(squash: str) -> str:
    """Returns the name that the layer stores. Derf is the published name of the layer with erf."""
    if squash == "derf":
        return "erf"
    if squash not in SQUASHES:
        raise ValueError(f"squash must be one of {', '.join(SQUASHES)}, but is {squash!r}")
    return squash


def _check_input(x: Tensor, form: Form) -> None:
    shape, channels_first, _ = form
    _check_tensor("x", x)
    if x.dtype not in _DTYPES:
        raise TypeError(f"x must be float32, bfloat16, float16 or float64, but is {x.dtype}")
    if x.is_sparse:
        raise TypeError("x must be dense, but is sparse; call .to_dense()")
    first = 1 if channels_first else x.dim() - len(shape)
    if first < 0 or tuple(x.shape[first : first + len(shape)]) != shape:
        sizes = ", ".join([str(size) for size in shape])
        expected = f"(batch, {sizes}, ...)" if channels_first else f"(..., {sizes})"
        raise ValueError(f"x must have the shape {expected}, but has {tuple(x.shape)}")


def _dtypes_mix(x: Tensor, parameter: Tensor) -> bool:
    if mixes(x.dtype, parameter.dtype):
        return True
    # Autocast gives a 16-bit model inputs of the other 16-bit type, which a norm takes too.
    device, are_half = x.device.type, x.dtype in HALF_DTYPES and parameter.dtype in HALF_DTYPES
    return (
        are_half and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    )


def _check_shape(name: str, value: Tensor, x: Tensor, form: Form) -> None:
    shape, channels_first, _ = form
    given = tuple(value.shape)
    if name in ("alpha", "shift"):
        if value.numel() != 1 and given != shape:
            raise ValueError(
                f"{name} must hold one value or have the shape {shape}, but has the shape {given}"
            )
    elif given != shape:
        ones = (1,) * (x.dim() - 1 - len(shape))
        example = (*shape, *ones) if channels_first else (*ones, *shape)
        has_batch = x.dim() > len(shape)
        if not (has_batch and given[1:] == example and (given[0] == x.shape[0] or given[0] == 1)):
            other = f", or {(x.shape[0], *example)} for one set an example" if has_batch else ""
            raise ValueError(f"{name} must have the shape {shape}{other}, but has {given}")


def _check_parameter(name: str, value: Tensor, x: Tensor, form: Form) -> None:
    _check_tensor(name, value)
    _check_shape(name, value, x, form)
    if value.device != x.device:
        raise ValueError(
            f"x is on the device {x.device}, but {name} is on {value.device}; move one with .to()"
        )
    if not _dtypes_mix(x, value):
        raise TypeError(
            f"x has the dtype {x.dtype}, but {name} has {value.dtype}; cast one with .to() "
            "(only float32 and a 16-bit type mix)"
        )


def check_arguments(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
) -> None:
    checked_squash(form[2])
    _check_input(x, form)
    _check_parameter("alpha", alpha, x, form)
    for name, value in (("weight", weight), ("bias", bias), ("shift", shift)):
        if value is not None:
            _check_parameter(name, value, x, form)


def check_residual(x: Tensor, residual: Tensor) -> None:
    _check_tensor("x", x)
    _check_tensor("residual", residual)
    if residual.shape != x.shape:
        raise ValueError(
            f"residual must have the shape of x, {tuple(x.shape)}, but has {tuple(residual.shape)}"
        )
    if residual.device != x.device:
        raise ValueError(f"x is on the device {x.device}, but residual is on {residual.device}")
    if residual.dtype not in _DTYPES:
        raise TypeError(f"residual must have a floating-point dtype, but is {residual.dtype}")
