"""Folds constant gains and offsets into the linear layers beside them, so that fewer are rounded.

A linear layer is a MatMul with a constant matrix, and then perhaps an Add of its bias.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dyt.export.editing import (
    Array,
    Editor,
    Node,
    Value,
    attribute,
    constant,
    is_real,
    made_by,
    readers,
    with_constant,
)

_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_DEEPEST = 12  # nodes, through which a gain is taken back


class Linear(NamedTuple):
    x: Value
    matrix: Array  # inputs x outputs
    bias: Array

    def add_to(self, editor: Editor, like: Value = None) -> Value:
        y = editor.add("MatMul", self.x, self.matrix, like=like)
        return editor.add("Add", y, self.bias, like=like) if self.bias.any() else y


def by_channel(value: Value, operator: str) -> tuple[Value, Array] | None:
    """The x and c of `operator(x, c)`, if c is one number, or one for each of x's channels."""
    node = made_by(value, operator)
    if not (node and is_real(value) and (found := with_constant(node)) and found[0].shape):
        return None
    x, c = found
    is_row = c.size == 1 or c.size == c.shape[-1] == x.shape[-1]
    return (x, c.reshape(-1)) if is_row and c.ndim <= len(x.shape) else None


def linear_at(value: Value) -> Linear | None:
    x, bias = by_channel(value, "Add") or (value, 0)
    if (x is not value and len(readers(x)) > 1) or not (node := made_by(x, "MatMul")):
        return None
    if (matrix := constant(node.inputs[1])) is None or matrix.ndim != 2:
        return None
    return Linear(node.inputs[0], matrix, np.zeros_like(matrix[0]) + bias)


def gemm_as_product(editor: Editor, node: Node) -> Value | None:
    if node.op_type != "Gemm" or attribute(node, "transA") or constant(node.inputs[1]) is None:
        return None
    matrix, bias = (constant(value) for value in (*node.inputs, None)[1:3])
    matrix = attribute(node, "alpha", 1) * (matrix.T if attribute(node, "transB") else matrix)
    if len(node.inputs) == 3 and (bias is None or bias.ndim > 1):
        return None
    bias = np.zeros_like(matrix[0]) + (0 if bias is None else attribute(node, "beta", 1) * bias)
    return Linear(node.inputs[0], matrix, bias).add_to(editor, node.outputs[0])


def unflatten_product(editor: Editor, node: Node) -> Value | None:
    """GPT-2 flattens the tokens before each linear layer, and unflattens them after it."""
    if node.op_type != "Reshape" or not (layer := linear_at(node.inputs[0])):
        return None
    before, y = made_by(layer.x, "Reshape"), node.outputs[0]
    if not (before and before.inputs[0].shape and y.shape) or len(readers(node.inputs[0])) > 1:
        return None
    x = before.inputs[0]
    if list(x.shape) != [*y.shape[:-1], len(layer.matrix)] or y.shape.has_unknown_dim():
        return None
    return layer._replace(x=x).add_to(editor, y)


def divide_by_multiplying(editor: Editor, node: Node) -> Value | None:
    if node.op_type == "Neg" and is_real(node.outputs[0]):
        return editor.add("Mul", node.inputs[0], -1.0)
    if node.op_type == "Div" and is_real(node.outputs[0]):
        divisor = constant(node.inputs[1])
        return None if divisor is None else editor.add("Mul", node.inputs[0], 1 / divisor)
    return None


def into_reader(editor: Editor, node: Node) -> Value | None:
    """A DyT's weight and bias, or a whole linear layer, into the linear layer that reads it."""
    y = node.outputs[0]
    if node.op_type != "MatMul" or not (layer := linear_at(y)):
        return None
    if found := by_channel(layer.x, "Add"):
        bias = (found[1][:, None] * layer.matrix).sum(axis=0)
        return Linear(found[0], layer.matrix, bias).add_to(editor, y)
    if found := by_channel(layer.x, "Mul"):
        return editor.add("MatMul", found[0], found[1][:, None] * layer.matrix)
    first = linear_at(layer.x)
    if first and len(readers(layer.x)) == 1:
        size = len(first.matrix) * layer.matrix.shape[1]
        if size <= first.matrix.size + layer.matrix.size:
            return editor.add("MatMul", first.x, first.matrix @ layer.matrix)
    return None


def join_offsets(editor: Editor, node: Node) -> Value | None:
    """Two in a row; or that of a post-norm block's shortcut, which its linear layer takes."""
    if node.op_type != "Add":
        return None
    y = node.outputs[0]
    if (outer := by_channel(y, "Add")) and len(readers(outer[0])) == 1:
        inner = by_channel(outer[0], "Add")
        return inner and editor.add("Add", inner[0], inner[1] + outer[1])
    for a, b in (node.inputs, node.inputs[::-1]):
        layer, shortcut = linear_at(a), by_channel(b, "Add")
        if layer and shortcut and not linear_at(b) and len(readers(a)) == 1:
            biased = layer._replace(bias=layer.bias + shortcut[1])
            return editor.add("Add", biased.add_to(editor, a), shortcut[0])
    return None


def into_writers(editor: Editor, node: Node) -> Value | None:
    """A gain, such as alpha or attention's factor, into the constants that made its operand."""
    found = by_channel(node.outputs[0], "Mul") if node.op_type == "Mul" else None
    if found and _takers(*found, _DEEPEST) is not None:
        return _scaled(editor, *found)
    return None


def _takers(value: Value, gain: Array, depth: int) -> list[int] | None:
    """The operands of its node that take the gain. None unless it ends in constants alone."""
    if constant(value) is not None:
        return []
    if depth == 0 or len(readers(value)) > 1 or (node := value.producer()) is None:
        return None
    is_number = gain.size == 1
    if node.op_type == "Add":
        choices = [[0, 1]]
    elif node.op_type == "Mul":
        choices = [[i] for i in (0, 1) if constant(node.inputs[i]) is not None]
    elif node.op_type == "MatMul":
        choices = [[1]] if constant(node.inputs[1]) is not None else [[0], [1]] * is_number
    elif node.op_type == "Gather":
        choices = [[0]] * (is_number or attribute(node, "axis", 0) == 0)
    else:
        choices = [[0]] * (node.op_type in _MOVES and is_number)
    for places in choices:
        if all(_takers(node.inputs[i], gain, depth - 1) is not None for i in places):
            return places
    return None


def _scaled(editor: Editor, value: Value, gain: Array) -> Value | Array:
    if (known := constant(value)) is not None:
        return known * (gain.item() if gain.size == 1 else gain)
    node, places = value.producer(), _takers(value, gain, _DEEPEST) or ()
    inputs = [_scaled(editor, x, gain) if i in places else x for i, x in enumerate(node.inputs)]
    return editor.like(node, *inputs)


def as_gemm(editor: Editor, node: Node) -> Value | None:
    """ONNX has a bias only in Gemm, and that works on rows."""
    y = node.outputs[0]
    layer = linear_at(y) if node.op_type == "Add" else None
    if not (layer and layer.x.shape):
        return None
    (inputs, outputs), add = layer.matrix.shape, editor.add
    if len(layer.x.shape) == 2:
        return add("Gemm", layer.x, layer.matrix.T, layer.bias, transB=1)
    rows = add("Gemm", add("Reshape", layer.x, [-1, inputs]), layer.matrix.T, layer.bias, transB=1)
    if y.shape is not None and y.shape.is_static():
        return add("Reshape", rows, list(y.shape))
    return add("Reshape", rows, add("Concat", add("Shape", layer.x, end=-1), [outputs], axis=0))
