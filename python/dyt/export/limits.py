"""Adds nodes that make a file fail at the input sizes for which it would be wrong."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from onnxscript import ir

# By the name of sympy's class. A size is never negative, so Div rounds down.
_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Pow", "Mod", "Min", "Max", "And", "Or")},
    "PythonMod": "Mod",
    "FloorDiv": "Div",
    "CleanDiv": "Div",
    "Equality": "Equal",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
}


def enforce(graph: Any, limits: list[Any]) -> None:
    """Makes the graph fail at run time on input sizes that break a condition.

    ONNX has no assertion, so a Reshape fails, and the runtime's error gives that node's name.
    """
    count = itertools.count()

    def node(operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> Any:
        added = ir.node(operator, inputs, attributes, name=name)
        added.outputs[0].name = f"dyt.limit_{next(count)}"
        graph.append(added)
        return added.outputs[0]

    def number(value: int) -> Any:
        return node("Constant", value_ints=[value])

    def computed(expression: Any) -> Any:
        kind = type(expression).__name__
        if expression.is_Integer:
            return number(int(expression))
        if expression.is_Symbol:
            places = ((x, i) for x in graph.inputs for i in range(len(x.shape)))
            x, axis = next((x, i) for x, i in places if str(x.shape[i]) == expression.name)
            return node("Shape", x, start=axis, end=axis + 1)
        if kind in ("Unequality", "Not"):
            return node("Not", computed(~expression))
        if kind not in _OPERATORS:
            raise ValueError(
                f"the model's trace holds only where {' and '.join(map(str, limits))}, which the "
                "file cannot test; pass dynamic_axes without those axes, so that they are fixed"
            )
        return functools.reduce(
            functools.partial(node, _OPERATORS[kind]), map(computed, expression.args)
        )

    zero = number(0)
    for limit in limits:
        size = node("Where", computed(limit), number(1), number(2))
        zero = node("Reshape", zero, size, name=f"this file holds only where {limit}")
    # Each output depends on the test, so that no optimiser can drop it.
    for index, output in enumerate(graph.outputs):
        tested = node("Reshape", output, node("Add", node("Shape", output), zero), allowzero=1)
        graph.outputs[index] = tested
        tested.type, tested.shape = output.type, output.shape
        tested.name, output.name = output.name, tested.name
