"""The dynamic axes of an export, the shape guards that its trace relied on, and their enforcing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from onnxscript import ir
from torch import Tensor

from dyt.model.variations import PADDING_MASKS, with_size

Point = dict[sympy.Symbol, int]  # a size for each free axis
_LARGEST = 1 << 24  # No axis is expected to be longer.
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


class Sizes:
    """The input shapes and the guards, as sympy expressions over the named dynamic axes."""

    def __init__(
        self, program: Any, tensors: Mapping[str, Tensor], names: Mapping[str, str]
    ) -> None:
        def named(expression: Any) -> Any:
            known = (s for s in expression.free_symbols if s.name in names)
            return expression.xreplace(
                {s: sympy.Symbol(names[s.name], integer=True) for s in known}
            )

        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        traced = [values[name] for name in program.graph_signature.user_inputs]
        free = [n for x in traced for n in x.shape if isinstance(n, torch.SymInt)]
        self._tensors = tensors
        self._shapes = {
            name: [named(sympy.sympify(n)) for n in x.shape]
            for name, x in zip(tensors, traced, strict=True)
        }
        self.example = self._sizes_in(tensors)
        guards = map(named, _guards(program, free[0].node.shape_env) if free else ())
        self.guards = [
            guard
            for guard in dict.fromkeys(guards)
            if guard.free_symbols and guard.free_symbols <= self.example.keys()
        ]

    def _sizes_in(self, inputs: Mapping[str, Any]) -> Point:
        pairs = (zip(shape, inputs[k].shape, strict=True) for k, shape in self._shapes.items())
        return {axis: size for axis, size in itertools.chain(*pairs) if axis.is_Symbol}

    def point_of(self, inputs: Mapping[str, Any]) -> Point | None:
        """The size of each dynamic axis in these inputs, or None if their shapes do not fit."""
        point = self._sizes_in(inputs)
        shapes = {k: [n.subs(point) for n in shape] for k, shape in self._shapes.items()}
        return point if all(list(inputs[k].shape) == v for k, v in shapes.items()) else None

    def inputs_at(self, point: Point) -> dict[str, Tensor]:
        """The example's tensors at other sizes, without padding."""
        inputs = {}
        for name, x in self._tensors.items():
            for axis, size in enumerate(n.subs(point) for n in self._shapes[name]):
                if size.is_Integer and size != x.shape[axis]:
                    x = with_size(x, axis, int(size))
            is_mask = name in PADDING_MASKS and x.dim() == 2
            inputs[name] = torch.full_like(x, PADDING_MASKS[name][0]) if is_mask else x
        return inputs

    def breaking(self, guard: Any) -> list[Point]:
        """Sizes at which the guard fails, the smallest first."""
        axes = sorted(guard.free_symbols, key=str)
        numbers = [abs(int(n)) for n in guard.atoms(sympy.Integer)]
        numbers += [1, 2, *(self.example[axis] for axis in axes)]
        near = {m for n in numbers for m in (n - 1, n, n + 1, 2 * n, 2 * n + 1)}
        points = []
        for axis in axes:
            sizes = near | {int(self.example[axis] * 2**power) for power in range(-6, 13)}
            for others in [{}, dict.fromkeys(axes, 1)][: len(axes)]:
                points += [self.example | others | {axis: n} for n in sizes if 0 < n <= _LARGEST]
        return sorted((p for p in points if not holds(guard, p)), key=lambda p: sum(p.values()))


def holds(guard: Any, point: Point) -> bool:
    try:
        return bool(guard.xreplace({axis: sympy.Integer(n) for axis, n in point.items()}))
    except ZeroDivisionError:
        return False


def _guards(program: Any, shape_env: Any) -> list[Any]:
    """Collects the trace's shape guards, which PyTorch's ONNX exporter would drop."""
    found = []
    for axis, bounds in program.range_constraints.items():
        found += [axis >= bounds.lower] if bounds.lower.is_Integer else []
        found += [axis <= bounds.upper] if bounds.upper.is_Integer else []
    asserted = itertools.chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values())
    return [shape_env.replace(guard) for guard in (*found, *(guard.expr for guard in asserted))]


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
