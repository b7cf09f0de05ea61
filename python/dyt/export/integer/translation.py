"""Translates a prepared ONNX graph of fixed sizes into LiteRT's operators, in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dyt.export.editing import Array, Node, Value, attribute, constant, made_by
from dyt.export.integer.emitting import Emitter
from dyt.export.integer.flatbuffer import Tensor
from dyt.export.integer.views import View

_ELEMENTWISE = {
    **{name: name.upper() for name in ("Add", "Sub", "Mul", "Tanh", "Relu", "Sqrt", "Equal")},
    **{name: name.upper() for name in ("Greater", "Less", "Abs")},
    **{name: f"LOGICAL_{name.upper()}" for name in ("And", "Or", "Not")},
    **{"Sigmoid": "LOGISTIC", "Where": "SELECT_V2", "Max": "MAXIMUM", "Min": "MINIMUM"},
}
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_VALID = 1  # as LiteRT numbers its paddings


def _kind(value: Value) -> str:
    return str(value.dtype.numpy().kind).replace("u", "i")


def _shape(value: Value) -> tuple[int, ...]:
    if value.shape is None or not value.shape.is_static():
        raise ValueError(f"LiteRT needs fixed sizes, but those of {value.producer().op_type} vary")
    return tuple(value.shape)


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class Translation(Emitter):
    """A method `_NAME` translates the operator NAME, and returns a view of its output."""

    def __init__(self, graph: Any, producer: str) -> None:
        super().__init__(producer)
        self.input_orders: dict[str, list[int]] = {}
        inputs = {value.name: self._input(value) for value in graph.inputs}
        for node in graph:
            self._node = node
            self._views |= zip(node.outputs, self._translated(node), strict=True)
        outputs = {value.name: self._tensor(self._view(value)) for value in graph.outputs}
        self.content = self._builder.finish(inputs, outputs)

    def _input(self, value: Value) -> Tensor:
        """Pictures have their channels last, and a mask is a float, so that it becomes int8."""
        shape, order = _shape(value), list(range(len(value.shape)))
        if len(shape) > 2 and all(node.op_type == "Conv" for node in value.consumers()):
            order = _channels_last(len(shape))
        self.input_orders[value.name] = order
        kind = "f" if value.name == "attention_mask" else _kind(value)
        tensor = self._builder.tensor(value.name, [shape[axis] for axis in order], kind)
        self._names[tensor] = value.name
        self._views[value] = View.of(tensor).moved(np.transpose, np.argsort(order))
        return tensor

    def _translated(self, node: Node) -> list[View]:
        kind = node.op_type
        if kind == "Split":
            axis = attribute(node, "axis", 0)
            ends = np.cumsum([_shape(value)[axis] for value in node.outputs])
            source, places = self._view(node.inputs[0])
            return [View(source, part) for part in np.split(places, ends[:-1], axis)]
        if kind in _RESHAPES:
            return [self._view(node.inputs[0]).moved(np.reshape, _shape(node.outputs[0]))]
        if kind in _ELEMENTWISE:
            return [self._each(_ELEMENTWISE[kind], *node.inputs, kind=_kind(node.outputs[0]))]
        if not hasattr(self, f"_{kind}"):
            raise ValueError(f"dyt has no form in LiteRT for this model's operator {kind}")
        return [getattr(self, f"_{kind}")(*node.inputs)]

    def _Transpose(self, x: Value) -> View:
        if constant(x) is not None:  # Its readers take the values.
            return View(Tensor(-1, (), "f"), np.zeros(()))
        return self._view(x).moved(np.transpose, attribute(self._node, "perm"))

    def _Expand(self, x: Value, _: Value) -> View:
        return self._view(x).moved(np.broadcast_to, _shape(self._node.outputs[0]))

    def _Slice(self, x: Value, *bounds: Value) -> View:
        starts, ends, axes, steps = map(constant, (*bounds, None, None)[:4])
        cut = [slice(None)] * len(x.shape)
        for i, axis in enumerate(range(len(starts)) if axes is None else axes):
            cut[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
        return self._view(x).moved(lambda places: places[tuple(cut)])

    def _Gather(self, x: Value, indices: Value) -> View:
        axis = attribute(self._node, "axis", 0)
        if (known := constant(indices)) is not None:
            return self._view(x).moved(np.take, known, axis)
        inputs = [self._tensor(self._view(each)) for each in (x, indices)]
        shape = _shape(self._node.outputs[0])
        return View.of(self._add("GATHER", inputs, shape, _kind(x), axis=axis))

    def _Concat(self, *parts: Value) -> View:
        inputs = [self._tensor(self._view(each)) for each in parts]
        shape, axis = _shape(self._node.outputs[0]), attribute(self._node, "axis")
        return View.of(self._add("CONCATENATION", inputs, shape, inputs[0].kind, axis=axis))

    def _Cast(self, x: Value) -> View:
        view, kind = self._view(x), _kind(self._node.outputs[0])
        return view if view.source.kind == kind else self._each("CAST", view, kind=kind)

    def _CumSum(self, x: Value, axis: Value) -> View:
        options = {name: bool(attribute(self._node, name)) for name in ("exclusive", "reverse")}
        inputs = [self._tensor(self._view(x)), constant(axis)]
        return View.of(self._add("CUMSUM", inputs, _shape(x), _kind(x), **options))

    def _Gelu(self, x: Value) -> View:
        return self._each("GELU", x, approximate=attribute(self._node, "approximate") == "tanh")

    def _Clip(self, x: Value, low: Value = None, high: Value = None) -> View:
        y = self._view(x)
        for name, bound in (("MAXIMUM", low), ("MINIMUM", high)):
            y = y if bound is None else self._each(name, y, bound, kind=_kind(x))
        return y

    def _Pow(self, x: Value, power: Value) -> View:
        if (count := constant(power)) is None or count.item() not in (2, 3):
            raise ValueError("dyt has no form in LiteRT for this model's operator Pow")
        square = self._each("MUL", x, x)
        return square if count.item() == 2 else self._each("MUL", square, x)

    def _Reciprocal(self, x: Value) -> View:
        root = made_by(x, "Sqrt")
        return self._each("RSQRT", root.inputs[0]) if root else self._each("DIV", 1.0, x)

    def _Div(self, x: Value, divisor: Value) -> View:
        """An NPU has no division, but has a table for the inverse root of a count or a length."""
        if not made_by(divisor, "Clip", "Expand", "Sqrt", "ReduceL2") or _kind(x) != "f":
            return self._each("DIV", x, divisor, kind=_kind(x))
        root = self._each("RSQRT", divisor)
        return self._each("MUL", self._each("MUL", x, root), root)

    def _reduction(self, reduce: Callable[[View, Sequence[int]], View], x: Value) -> View:
        axes = constant((*self._node.inputs, None)[1])
        y = reduce(self._view(x), range(len(x.shape)) if axes is None else axes.tolist())
        return y.moved(np.reshape, _shape(self._node.outputs[0]))

    def _ReduceSum(self, x: Value, *_: Value) -> View:
        return self._reduction(functools.partial(self._reduced, "SUM"), x)

    def _ReduceMean(self, x: Value, *_: Value) -> View:
        return self._reduction(functools.partial(self._reduced, "MEAN"), x)

    def _ReduceL2(self, x: Value, *_: Value) -> View:
        def length(view: View, axes: Sequence[int]) -> View:
            squares = self._reduced("SUM", self._each("MUL", view, view), axes)
            return self._each("MUL", squares, self._each("RSQRT", squares))

        return self._reduction(length, x)

    def _normalised(self, x: Value, axes: Sequence[int], *affine: Array | None) -> View:
        y = self._each("SUB", x, self._reduced("MEAN", self._view(x), axes))
        variance = self._reduced("MEAN", self._each("MUL", y, y), axes)
        eps = float(attribute(self._node, "epsilon", 1e-5))
        y = self._each("MUL", y, self._each("RSQRT", self._each("ADD", variance, eps)))
        for name, values in zip(("MUL", "ADD"), affine, strict=True):
            y = y if values is None else self._each(name, y, values)
        return y

    def _LayerNormalization(self, x: Value, weight: Value, bias: Value = None) -> View:
        axes = range(attribute(self._node, "axis", -1) % len(x.shape), len(x.shape))
        return self._normalised(x, axes, constant(weight), constant(bias))

    def _InstanceNormalization(self, x: Value, *affine: Value) -> View:
        shape = [-1] + [1] * (len(x.shape) - 2)
        columns = (np.reshape(constant(each), shape) for each in affine)
        return self._normalised(x, range(2, len(x.shape)), *columns)

    def _Softmax(self, x: Value) -> View:
        axis = attribute(self._node, "axis", -1)
        rows = self._tensor(self._view(x).moved(np.swapaxes, axis, -1))
        y = self._add("SOFTMAX", [rows], rows.shape, beta=1.0)
        return View.of(y).moved(np.swapaxes, axis, -1)

    def _Gemm(self, x: Value, weight: Value, bias: Value = None) -> View:
        if not attribute(self._node, "transB") or constant(weight) is None:
            raise ValueError("dyt has no form in LiteRT for this model's operator Gemm")
        return self._layer(x, constant(weight), constant(bias))

    def _layer(self, x: Value | View, weight: Array, bias: Array | None) -> View:
        rows = self._tensor(self._view(x).moved(np.reshape, (-1, weight.shape[1])))
        inputs = [rows, weight, np.zeros(len(weight)) if bias is None else bias]
        return View.of(self._add("FULLY_CONNECTED", inputs, (rows.shape[0], len(weight))))

    def _MatMul(self, a: Value, b: Value) -> View:
        if (matrix := constant(b)) is not None and matrix.ndim == 2:
            return self._layer(a, matrix.T, None).moved(np.reshape, _shape(self._node.outputs[0]))
        # An Ethos-U multiplies rows by rows, and would transpose b itself.
        inputs = [
            self._tensor(self._view(a)),
            self._tensor(self._view(b).moved(np.swapaxes, -1, -2)),
        ]
        return View.of(self._add("BATCH_MATMUL", inputs, _shape(self._node.outputs[0]), adjY=True))

    def _patches(self, picture: View, kernel: Array, bias: Array) -> View:
        """As a linear layer: an Ethos-U takes as long for one wide stride as for all the rest."""
        (count, _, rows, columns), (_, height, width, _) = (
            _shape(self._node.outputs[0]),
            kernel.shape,
        )
        grid = picture.places[:, : rows * height, : columns * width]
        grid = grid.reshape(count, rows, height, columns, -1).swapaxes(2, 3)
        y = self._layer(View(picture.source, grid), kernel.reshape(len(kernel), -1), bias)
        return y.moved(np.reshape, (count, rows, columns, -1)).moved(np.moveaxis, -1, 1)

    def _Conv(self, x: Value, weight: Value, bias: Value = None) -> View:
        node, rank = self._node, len(x.shape)
        if rank not in (3, 4) or (kernel := constant(weight)) is None:
            raise ValueError("dyt has no form in LiteRT for this model's operator Conv")

        def as_picture(array: Array) -> Array:
            return np.moveaxis(array if rank == 4 else array[:, :, None], 1, -1)

        def pair(values: Sequence[int] | None, usual: int) -> list[int]:
            return [usual, usual, *(values or ())][-2:]

        picture, pads = self._view(x).moved(as_picture), attribute(node, "pads") or [0] * 4
        margins = np.zeros((4, 2), np.int32)
        margins[1:3] = np.transpose([pair(half, 0) for half in np.reshape(pads, (2, -1)).tolist()])
        strides, dilations = (pair(attribute(node, name), 1) for name in ("strides", "dilations"))
        options: dict[str, Any] = dict(zip(("strideH", "strideW"), strides, strict=True))
        options |= zip(("dilationHFactor", "dilationWFactor"), dilations, strict=True)
        groups, shape = attribute(node, "group", 1), _shape(node.outputs[0])
        biases = np.zeros(len(kernel)) if bias is None else constant(bias)
        if (
            groups == 1
            and not margins.any()
            and list(kernel.shape[2:]) == strides
            and max(dilations) == 1
        ):
            return self._patches(picture, as_picture(kernel), biases)
        parts = []
        for places, weights, offsets in zip(
            np.split(picture.places, groups, -1),
            np.split(as_picture(kernel), groups),
            np.split(biases, groups),
            strict=True,
        ):
            part = self._tensor(View(picture.source, places))
            if margins.any():
                part = self._add(
                    "PAD", [part, margins], np.add(part.shape, margins.sum(1)).tolist()
                )
            size = [shape[0], *pair(shape[2:], 1), len(weights)]
            parts.append(
                self._add("CONV_2D", [part, weights, offsets], size, padding=_VALID, **options)
            )
        y = parts[0]
        if groups > 1:
            y = self._add("CONCATENATION", parts, [*y.shape[:3], shape[1]], axis=3)
        return View.of(y).moved(np.moveaxis, -1, 1).moved(np.reshape, shape)
