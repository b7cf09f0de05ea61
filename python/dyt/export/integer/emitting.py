"""Adds LiteRT's operators on views, and moves a view's values only once something needs them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dyt.export.editing import Array, Node, Value, constant
from dyt.export.integer.flatbuffer import Builder, Tensor
from dyt.export.integer.views import View, route_to


class Emitter:
    def __init__(self, producer: str) -> None:
        self._builder = Builder(producer)
        self._views: dict[Value, View] = {}
        self._made: dict[tuple[Tensor, tuple[int, ...], bytes], Tensor] = {}
        self.nodes: dict[str, Node] = {}  # by a tensor's name: the node that it was made for
        self.sources: dict[str, str] = {}  # of a tensor that was only moved: where from
        self._names: dict[Tensor, str] = {}
        self._node: Node = None  # that is being translated

    def _add(
        self,
        name: str,
        inputs: Sequence[Any],
        shape: Sequence[int],
        kind: str = "f",
        **options: Any,
    ) -> Tensor:
        label = f"{self._node.name}:{len(self.nodes)}"
        self.nodes[label] = self._node
        self._names[output := self._builder.tensor(label, shape, kind)] = label
        return self._builder.add(name, inputs, output, **options)

    def name_of(self, value: Value) -> str | None:
        """Of the tensor that holds a value of the graph."""
        return self._names.get(self._views[value].source) if value in self._views else None

    def _view(self, value: Value | View) -> View:
        if isinstance(value, View):
            return value
        known = constant(value)
        return self._views[value] if known is None else View.of(self._builder.constant(known))

    def _move(self, name: str, x: Tensor, arguments: Sequence[Any], shape: Sequence[int]) -> Tensor:
        moved = self._add(name, [x, *arguments], shape, x.kind)
        if (source := self._names.get(x)) is not None:
            self.sources[self._names[moved]] = self.sources.get(source, source)
        return moved

    def _reshaped(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = np.array(shape, np.int32)
        return x if x.shape == tuple(shape) else self._move("RESHAPE", x, [sizes], shape)

    def _tensor(self, view: View) -> Tensor:
        key = view.source, view.places.shape, hashlib.sha1(view.places.tobytes()).digest()
        if key not in self._made:
            self._made[key] = self._reshaped(self._moved(view), view.places.shape)
        return self._made[key]

    def _moved(self, view: View) -> Tensor:
        x, places = view
        if (route := route_to(view)) is None:
            flat = self._reshaped(x, [math.prod(x.shape)])
            return self._move("GATHER", flat, [places.ravel()], [places.size])
        shape, starts, sizes, order = route
        if sizes != shape:
            x = self._move("SLICE", self._reshaped(x, shape), [starts, sizes], sizes)
        if order != sorted(order):
            x = self._move(
                "TRANSPOSE", self._reshaped(x, sizes), [order], [sizes[i] for i in order]
            )
        return x

    def _each(self, name: str, *operands: Any, kind: str = "f", **options: Any) -> View:
        """An elementwise operator, in its largest operand's layout, and with no repeats."""
        parts = [x if isinstance(x, View | np.ndarray) else self._operand(x) for x in operands]
        shape = np.broadcast_shapes(
            *((x.places if isinstance(x, View) else x).shape for x in parts)
        )

        def padded(array: Array) -> Array:
            return array[(None,) * (len(shape) - array.ndim)]

        parts = [x.compact().moved(padded) if isinstance(x, View) else padded(x) for x in parts]
        order = max((x for x in parts if isinstance(x, View)), key=lambda x: x.places.size).order()
        inputs = [
            self._tensor(x.moved(np.transpose, order))
            if isinstance(x, View)
            else x.transpose(order)
            for x in parts
        ]
        y = self._add(
            name, inputs, np.broadcast_shapes(*(x.shape for x in inputs)), kind, **options
        )
        return View.of(y).moved(np.transpose, np.argsort(order)).moved(np.broadcast_to, shape)

    def _operand(self, value: Value | float) -> View | Array:
        known = np.array(value) if isinstance(value, float) else constant(value)
        return self._views[value] if known is None else known

    def _reduced(self, name: str, x: View, axes: Sequence[int]) -> View:
        """The axes stay, with a size of 1."""
        axes = [axis % x.places.ndim for axis in axes]
        whole = [1 if axis in axes else size for axis, size in enumerate(x.places.shape)]
        if all(x.places.strides[axis] for axis in axes):
            x = x.compact()
        shape = [1 if axis in axes else size for axis, size in enumerate(x.places.shape)]
        y = self._add(name, [self._tensor(x), axes], shape, x.source.kind, keepDims=True)
        return View.of(y).moved(np.broadcast_to, whole)
