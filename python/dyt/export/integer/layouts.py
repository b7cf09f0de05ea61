"""Rules that move less data about, since an NPU can spend more on that than on its products."""

from __future__ import annotations

import math

import numpy as np

from dyt.export.editing import Editor, Node, Value, attribute, constant, made_by, readers
from dyt.export.integer.affines import Linear, linear_at

_BY_TOKEN = ("Add", "Mul", "Tanh", "Sigmoid", "Gelu", "Relu", "Erf", "LayerNormalization", "MatMul")


def join_transposes(editor: Editor, node: Node) -> Value | None:
    if node.op_type != "Transpose" or not (first := made_by(node.inputs[0], "Transpose")):
        return None
    order = [attribute(first, "perm")[axis] for axis in attribute(node, "perm")]
    return editor.add("Transpose", first.inputs[0], perm=order)


def _part(layer: Linear, start: int, size: int) -> Linear:
    return Linear(layer.x, layer.matrix[:, start : start + size], layer.bias[start : start + size])


def split_fused_layer(editor: Editor, node: Node) -> Value | None:
    """Queries, keys and values each get a layer, and so a scale, of their own."""
    if node.op_type == "Split" and (layer := linear_at(node.inputs[0])):
        shape = node.inputs[0].shape
        if shape and attribute(node, "axis", 0) in (-1, len(shape) - 1):
            sizes = [output.shape[-1] for output in node.outputs]
            for output, end, size in zip(node.outputs, np.cumsum(sizes), sizes, strict=True):
                editor.replace(output, _part(layer, end - size, size).add_to(editor, output))
        return None
    # As in timm: the output is cut into (parts, heads, channels), and the parts come first.
    picked = node.op_type == "Squeeze" and made_by(node.inputs[0], "Slice")
    turned = picked and made_by(picked.inputs[0], "Transpose")
    cut = turned and made_by(turned.inputs[0], "Reshape")
    if not (cut and list(attribute(turned, "perm")) == [2, 0, 3, 1, 4]):
        return None
    layer, sizes = linear_at(cut.inputs[0]), cut.outputs[0].shape[2:]
    if not (layer and len(layer.x.shape) == 3 and all(isinstance(n, int) for n in sizes)):
        return None
    start, _, axis = (constant(value) for value in picked.inputs[1:4])
    if math.prod(sizes) != len(layer.bias) or start is None or np.any(axis) or start.item() < 0:
        return None
    width = sizes[1] * sizes[2]
    y = _part(layer, start.item() * width, width).add_to(editor)
    y = editor.add("Reshape", y, [0, 0, *sizes[1:]])
    return editor.add("Transpose", y, perm=[0, 2, 1, 3])


def pick_tokens_early(editor: Editor) -> None:
    """Where a head reads one token, what works on each token by itself runs for that one alone.

    The ranges of those tensors then suit that token too.
    """
    for pick in list(editor.graph):
        if pick.op_type != "Gather" or attribute(pick, "axis") != 1:
            continue
        x, index = pick.inputs
        if constant(index) is None or constant(index).ndim or len(x.shape or ()) != 3:
            continue
        early = {pick: None}
        for node in reversed(editor.graph):
            y = node.outputs[0]
            if _works_by_token(node) and readers(y) and all(map(early.__contains__, readers(y))):
                early[node] = None
        rows: dict[Value, Value] = {}
        for node in reversed(list(early)[1:]):
            for value in node.inputs:
                if value not in rows and value is not None and len(value.shape) == 3:
                    rows[value] = editor.add("Gather", value, index, axis=1)
            rows[node.outputs[0]] = editor.like(node, *(rows.get(v, v) for v in node.inputs))
            rows[node.outputs[0]].shape = None
        if x in rows:
            editor.replace(pick.outputs[0], rows[x])
    editor.tidy()


def _works_by_token(node: Node) -> bool:
    if node.op_type not in _BY_TOKEN or attribute(node, "axis", -1) != -1:
        return False
    y, shapes = node.outputs[0].shape, [x.shape for x in node.inputs if x is not None]
    if y is None or len(y) != 3 or None in shapes:
        return False
    if node.op_type == "MatMul":
        return len(shapes[1]) == 2
    return all(len(shape) < 2 or (len(shape) == 3 and shape[1] == y[1]) for shape in shapes)
