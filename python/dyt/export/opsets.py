"""Takes an exported graph to the opset that a toolchain asks for."""

from __future__ import annotations

import math
from typing import Any

import onnx
import onnx_ir as ir

from dyt.export.editing import Editor, Node, Value, attribute, constant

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
    rules = [_spell_out_gelu] * (opset < 20) + [_axes_as_attribute, _split_by_count] * (opset < 18)
    Editor(model).apply(*rules)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.domain == "":
            _fit_to_schema(node, opset)
    model.opset_imports[""] = opset


def _fit_to_schema(node: Node, opset: int) -> None:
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


def _spell_out_gelu(editor: Editor, node: Node) -> Value | None:
    """In the order in which toolchains recognise it."""
    if node.op_type != "Gelu":
        return None
    (x,), add = node.inputs, editor.add

    def number(value: float) -> Value:
        return editor.value(value) if x.dtype == ir.DataType.FLOAT else add("CastLike", value, x)

    if attribute(node, "approximate") == "tanh":
        cubic = add("Add", x, add("Mul", add("Pow", x, number(3.0)), number(0.044715)))
        curve = add("Tanh", add("Mul", cubic, number(math.sqrt(2 / math.pi))))
    else:
        curve = add("Erf", add("Div", x, number(math.sqrt(2))))
    return add("Mul", add("Mul", x, add("Add", curve, number(1.0))), number(0.5))


def _axes_as_attribute(editor: Editor, node: Node) -> Value | None:
    if not node.op_type.startswith("Reduce") or node.op_type == "ReduceSum":
        return None
    if len(node.inputs) < 2 or (axes := constant(node.inputs[1])) is None or not axes.size:
        return None
    keeps = attribute(node, "keepdims", 1)
    return editor.add(node.op_type, node.inputs[0], axes=axes.tolist(), keepdims=keeps)


def _split_by_count(editor: Editor, node: Node) -> None:
    """An older Split makes equal parts by itself, and takes the sizes of others."""
    if node.op_type == "Split" and node.attributes.pop("num_outputs", None) is not None:
        sizes = [output.shape[attribute(node, "axis", 0)] for output in node.outputs]
        if all(isinstance(size, int) for size in sizes):
            node.resize_inputs(2)
            node.replace_input_with(1, editor.value(sizes))
