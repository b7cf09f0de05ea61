"""Recognises linear layers and convolutions among ATen operators, and picks out their operands."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from dyt.common.torch_internals import schema_of

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Operands(NamedTuple):
    x: Tensor
    weight: Tensor  # outputs x inputs, then a convolution's kernel
    bias: Tensor | None
    axis: int  # of x, over which the map sums


def takes_bias(module: nn.Module) -> bool:
    """Whether its forward is one that is known to add `module.bias`."""
    return any(isinstance(module, c) and type(module).forward is c.forward for c in _LAYERS)


def bias_name(module: nn.Module) -> str | None:
    """Of the bias that the module's own product is known to add, if it has one."""
    if type(module) is nn.MultiheadAttention and module.in_proj_weight is not None:
        return "in_proj_bias"
    return "bias" if takes_bias(module) else None


def lacks_bias(module: nn.Module) -> bool:
    """Whether it has none, and would add one."""
    return (name := bias_name(module)) is not None and getattr(module, name) is None


def operands_of(op: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Operands | None:
    if name not in ("linear", "addmm", "mm", "matmul", *_CONVOLUTIONS):
        return None
    given = dict(zip((a.name for a in schema_of(op).arguments), args, strict=False)) | kwargs
    if name in _CONVOLUTIONS:
        # The zeros of a padding lack the DyT's bias.
        padding = given.get("padding", "valid")
        if given.get("groups", 1) != 1 or (padding != "valid" and any(padding)):
            return None
        return Operands(args[0], args[1], given.get("bias"), 1 - args[1].dim())
    if name == "addmm":
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1
        return Operands(args[1], args[2].t(), args[0], -1) if is_plain else None
    if args[1].dim() != 2:
        return None
    return Operands(args[0], args[1] if name == "linear" else args[1].t(), given.get("bias"), -1)
