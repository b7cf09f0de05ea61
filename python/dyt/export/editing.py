"""Reads and changes an ONNX graph in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

Value: TypeAlias = Any
Node: TypeAlias = Any
Array: TypeAlias = Any


def constant(value: Value) -> Array:
    """Its values, or None. A tied table reaches the output layer through a Transpose."""
    if value is not None and (node := made_by(value, "Transpose")):
        found = constant(node.inputs[0])
        return None if found is None else found.transpose(attribute(node, "perm"))
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def attribute(node: Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def made_by(value: Value, *operators: str) -> Node:
    """Its node if that is one of these, or else None."""
    node = value.producer()
    return node if node is not None and node.op_type in operators else None


def readers(value: Value) -> list[Node]:
    """The nodes that read its values, and not only its shape. None stands for the graph's user."""
    nodes = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    return nodes + [None] * value.is_graph_output()


def is_real(value: Value) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def with_constant(node: Node) -> tuple[Value, Array] | None:
    """A binary node's operands, if just one is a constant: the other first."""
    a, b = node.inputs
    known = [(x, c) for x, other in ((a, b), (b, a)) if (c := constant(other)) is not None]
    return known[0] if len(known) == 1 else None


class Editor:
    """Adds nodes in any order. `tidy` sorts them, names them and drops those that nothing reads."""

    def __init__(self, model: Any) -> None:
        self.model, self.graph = model, model.graph
        self._count = len(self.graph) + len(self.graph.initializers)

    def _name(self, kind: str) -> str:
        self._count += 1
        while f"{kind}.{self._count}" in self.graph.initializers:
            self._count += 1
        return f"{kind}.{self._count}"

    def value(self, given: Value | Array) -> Value:
        if given is None or isinstance(given, ir.Value):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32 if array.dtype.kind == "f" else array.dtype, order="C")
        tensor = ir.tensor(array, name=self._name("constant"))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add(self, operator: str, *inputs: Any, like: Value = None, **attributes: Any) -> Value:
        """The output has the type and the shape of `like`. Without it, `tidy` infers them."""
        node = ir.node(operator, list(map(self.value, inputs)), attributes)
        node.name = node.outputs[0].name = self._name(operator)
        if like is not None:
            node.outputs[0].type, node.outputs[0].shape = like.type, like.shape
        self.graph.append(node)
        return node.outputs[0]

    def like(self, node: Node, *inputs: Any) -> Value:
        """The same operator on other inputs of the same shapes."""
        attributes = {name: each.value for name, each in node.attributes.items()}
        return self.add(node.op_type, *inputs, like=node.outputs[0], **attributes)

    def replace(self, old: Value, new: Value) -> None:
        if old.is_graph_output():
            if new.is_graph_output() or new.producer() is None:
                new = self.add("Identity", new)
            self.graph.outputs[list(self.graph.outputs).index(old)] = new
            new.name, old.name = old.name, self._name("replaced")
        if old.shape is not None:
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new)
        self._drop(old.producer())

    def _drop(self, node: Node | None) -> None:
        """At once, so that the next rule sees who really reads a value."""
        waiting = [node]
        while waiting:
            if (node := waiting.pop()) is None or node.graph is None:
                continue
            if not any(output.uses() or output.is_graph_output() for output in node.outputs):
                waiting += [value.producer() for value in node.inputs if value is not None]
                self.graph.remove(node, safe=True)

    def apply(self, *rules: Callable[[Editor, Node], Value | None]) -> None:
        """Until none applies. Each returns what takes the place of a node's output, or None."""
        has_changed = True
        while has_changed:
            has_changed = False
            for node in list(self.graph):
                for rule in rules:
                    if node.graph is not None and (new := rule(self, node)) is not None:
                        self.replace(node.outputs[0], new)
                        has_changed = True
            self.graph.sort()
        self.tidy()

    def tidy(self) -> None:
        self.graph.sort()
        common.RemoveUnusedNodesPass()(self.model)
        common.NameFixPass()(self.model)
        common.ShapeInferencePass(strict_mode=False)(self.model)
