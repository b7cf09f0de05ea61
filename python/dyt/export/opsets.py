"""Takes an exported graph to the opset that a toolchain asks for."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from dyt._core import export as core
from dyt.export.editing import editing

USUAL = 20  # the newest that ONNX Runtime 1.17 reads. PyTorch's default moves with its releases.
OLDEST, NEWEST = 17, 23
# Between those, these operators kept their arguments and changed what they mean.
_REDEFINED = {"DFT", "GridSample", "GroupNormalization"}


def check(opset: int) -> None:
    if opset not in range(OLDEST, NEWEST + 1):
        raise ValueError(f"the opset must be from {OLDEST} to {NEWEST}, but is {opset!r}")


def convert(model: Any, opset: int) -> None:
    """In place. Between these versions most operators only gained types, and need no change.

    ONNX's own converter has no way down for Gelu or Split, and copies the weights.
    """
    if opset == model.opset_imports.get("", opset):
        return
    with editing(model) as graph:
        core.lower_to_opset(graph, opset)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.domain == "":
            _fit_to_schema(node, opset)
    model.opset_imports[""] = opset


def _fit_to_schema(node: Any, opset: int) -> None:
    old = onnx.defs.get_schema(node.op_type, USUAL) if onnx.defs.has(node.op_type, USUAL) else None
    if old is None or not onnx.defs.has(node.op_type, opset):
        raise ValueError(f"opset {opset} has no operator {node.op_type}, which this model needs")
    new = onnx.defs.get_schema(node.op_type, opset)
    fits = len(node.inputs) <= new.max_input
    for name in set(node.attributes) - set(new.attributes):
        default = old.attributes[name].default_value
        fits &= (
            bool(default.name) and ir.from_proto(default).value == node.attributes.pop(name).value
        )
    if not fits or (node.op_type in _REDEFINED and new.since_version != old.since_version):
        raise ValueError(f"this model's {node.op_type} has no form in opset {opset}")
    node.version = None
