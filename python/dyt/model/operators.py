"""Reads ATen operators: their names in the core's graph, and the operands of a linear layer."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dyt._core.graph import Op
from dyt.common.torch_internals import schema_of

_NAMES = {
    Op.FILL: "zero fill",
    Op.COPY: "to _to_copy type_as clone contiguous flatten index index_select repeat reshape roll",
    Op.DROPOUT: "dropout feature_dropout",
    Op.INLINE_NORM: "native_layer_norm _fused_rms_norm native_group_norm layer_norm rms_norm "
    "group_norm",
    Op.LOOKUP: "embedding",
    Op.LINEAR: "addmm linear _grouped_mm grouped_mm_fallback _int_mm _scaled_mm addmv mv",
    Op.PRODUCT: "mm bmm baddbmm matmul einsum",
    Op.CONVOLUTION: "convolution _convolution conv1d conv2d conv3d",
    Op.SOFTMAX: "_softmax _safe_softmax softmax",
    Op.MIXING: "cumsum exp _fft_c2c _fft_r2c avg_pool2d",
    Op.ROUTING: "topk",
    Op.ADD: "add",
    Op.MULTIPLY: "mul",
    Op.DIVIDE: "div",
    Op.POWER: "pow",
    Op.INVERSE_ROOT: "rsqrt",
    Op.RECTIFIER: "gelu silu relu leaky_relu elu celu mish hardswish",
    Op.SIGMOID: "sigmoid",
    Op.TANH: "tanh",
    Op.ERF: "erf",
    Op.ACTIVATION: "hardtanh glu softplus _prelu_kernel hardsigmoid",
}
_OP_NAMED = {name: op for op, names in _NAMES.items() for name in names.split()}
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
CASTS = ("to", "_to_copy", "type_as")
ARITHMETIC = (Op.ADD, Op.MULTIPLY, Op.DIVIDE, Op.POWER)


def op_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
    """`name` has no namespace, and is the same for an operator's in-place form."""
    if name.endswith("_like") or name.startswith("new_"):
        return Op.BLANK
    if name == "add" and (*args[2:], kwargs.get("alpha", 1))[0] != 1:
        return Op.WEIGHTED_ADD
    if name == "div" and kwargs.get("rounding_mode"):
        return Op.OTHER
    if name == "index" and args[0].dim() == 2 and len(args[1]) == 1:
        return Op.COPY if args[1][0].dtype == torch.bool else Op.GATHER
    return Op.ATTENTION if "attention" in name else _OP_NAMED.get(name, Op.OTHER)


def swaps_tokens(name: str, args: tuple[Any, ...]) -> bool:
    """Whether the batch and sequence axes change places."""
    if name == "transpose" and args[0].dim() == 3:
        return {axis % 3 for axis in args[1:]} == {0, 1}
    return name == "permute" and args[0].dim() == 3 and [a % 3 for a in args[1]] == [1, 0, 2]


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
