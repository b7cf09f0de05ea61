"""Hands an exported graph to the core's rules, and takes their changes back.

src/export/onnx_graph.hpp has the core's side. Values and nodes go by their names.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from dyt._core import export as core

_PLAIN_ATTRIBUTES = ("INT", "FLOAT", "STRING", "INTS")


class CoreGraph(core.Graph):
    def __init__(self, model: Any) -> None:
        super().__init__()
        common.NameFixPass()(model)
        graph = self._graph = model.graph
        given = (*graph.inputs, *graph.outputs, *graph.initializers.values())
        self._values = {x.name: x for x in (*given, *(y for node in graph for y in node.outputs))}
        self._symbols: list[str | None] = [None]  # The core numbers them from -1 down.
        for name, value in self._values.items():
            tensor = ir.convenience.get_const_tensor(value, propagate_shape_type=True)
            load = None if tensor is None else functools.partial(_as_array, tensor)
            shape = None if value.shape is None else list(map(self._number_of, value.shape))
            is_output = value.is_graph_output() or any(
                user.graph is not graph for user in value.consumers() if user.graph is not None
            )
            self.add_value(name, value.dtype or 0, shape, load, value.is_graph_input(), is_output)
        for node in graph:
            op = f"{node.domain}::{node.op_type}".removeprefix("::")
            inputs, outputs = (
                [x.name if x else "" for x in xs] for xs in (node.inputs, node.outputs)
            )
            plain = (
                each for each in node.attributes.values() if each.type.name in _PLAIN_ATTRIBUTES
            )
            self.add_node(node.name, op, inputs, outputs, {each.name: each.value for each in plain})

    def _number_of(self, size: Any) -> int:
        if isinstance(size, int):
            return size
        if size.value not in self._symbols:
            self._symbols.append(size.value)
        return -1 - self._symbols.index(size.value)

    def write_back(self) -> None:
        """Adds the new nodes. Those that they replace are left with no reader."""
        old, last = {node.name: node for node in self._graph}, None
        for node in self.nodes():
            if node.is_new:
                domain, _, op = node.op.rpartition("::")
                inputs = [x and self._input(x) for x in node.inputs]
                outputs = list(map(self._output, node.outputs))
                new = ir.node(
                    op, inputs, node.attributes, domain=domain, outputs=outputs, name=node.name
                )
                if last is None:
                    self._graph[0].prepend(new)
                else:
                    last.append(new)
            last = new if node.is_new else old[node.name]

    def _input(self, value: core.Value) -> Any:
        if value.name not in self._values:
            array = np.asarray(value.constant(), ir.DataType(value.type).numpy(), order="C")
            tensor = ir.tensor(array, name=value.name)
            self._values[value.name] = ir.val(
                value.name, tensor.dtype, tensor.shape, const_value=tensor
            )
            self._graph.register_initializer(self._values[value.name])
        return self._values[value.name]

    def _output(self, value: core.Value) -> Any:
        sizes = [n if n >= 0 else self._symbols[-1 - n] for n in value.shape or ()]
        new = ir.val(
            value.name, ir.DataType(value.type) or None, None if value.shape is None else sizes
        )
        if (old := self._values.get(value.name)) is not None:
            old.name = f"{value.name}.replaced"
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        elif value.is_output:
            self._graph.outputs.append(new)
        self._values[value.name] = new
        return new


def _as_array(tensor: Any, dtype: str) -> Any:
    return np.asarray(tensor.numpy(), dtype, order="C")


@contextlib.contextmanager
def editing(model: Any) -> Iterator[core.Graph]:
    """Yields the model's graph, and on exit makes the changes that the core has made to that."""
    graph = CoreGraph(model)
    yield graph
    graph.write_back()
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    common.ShapeInferencePass(strict_mode=False)(model)
