"""Exports each DyT as one custom node, which the library in bindings/onnxruntime runs."""

from __future__ import annotations

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn

from dyt._core import export as core
from dyt.export.editing import editing
from dyt.layer import DyT
from dyt.model.variations import PADDING_MASKS
from dyt.ops.formula import Form

DOMAIN = "dyt"
VERSION = 1


def check_dtypes(model: nn.Module) -> None:
    """Raises unless each DyT is float32. During the trace, the exporter would bury the error."""
    for name, module in model.named_modules():
        if isinstance(module, DyT) and module.alpha.dtype != torch.float32:
            raise ValueError(
                f"the fused operator is for float32, but {name or 'the layer'} is "
                f"{module.alpha.dtype}; call .float() on the model, or export it unfused"
            )


def as_node(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
) -> Tensor:
    """Emits one `DyT` node in place of the formula's operators, during an export."""
    _, channels_first, squash = form
    absent = torch.zeros(0, dtype=torch.float32, device=x.device)
    inputs = [x, alpha, *(absent if tensor is None else tensor for tensor in (weight, bias, shift))]
    for tensor in inputs:
        if tensor.dtype != torch.float32:
            raise ValueError(f"the fused operator is for float32, but a DyT got {tensor.dtype}")
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::DyT",
        inputs,
        {"squash": squash, "channels_first": int(channels_first)},
        dtype=x.dtype,
        shape=x.shape,
        version=VERSION,
    )


def absorb_additions(model: Any) -> None:
    """Fuses the residual addition and the bias before each DyT into an `AddDyT` node."""
    if not any(node.domain == DOMAIN for node in ir.traversal.RecursiveGraphIterator(model.graph)):
        raise ValueError("the trace met no DyT, so there is nothing to fuse; convert the model")
    with editing(model) as graph:
        core.absorb_additions(graph, set(PADDING_MASKS))
