"""Says why an operator of a quantised file does not run in 8 bits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from dyt.export.editing import Node, Value, constant, is_real

_NORM = "a norm that was kept needs a sum of squares and a square root"
_POOLING = "they come after the model's last layer, as pooling does"
_MASKS = "they work on masks, positions or sizes, which must be exact"
_SOFTMAX = "attention is spread over so many tokens that 8 bits would round it away"
_UNKNOWN = "dyt has no 8-bit form of them"


def activations_in(graph: Any) -> set[Value]:
    """The values that come from a float input, or from the rows of a table."""
    found = set(filter(is_real, graph.inputs))
    for node in graph:
        looks_up = node.op_type == "Gather" and constant(node.inputs[0]) is not None
        if looks_up or not found.isdisjoint(node.inputs):
            found.update(filter(is_real, node.outputs))
    return found


class Reasons:
    def __init__(self, graph: Any) -> None:
        self._activations = activations_in(graph)
        self._after_layers: set[Node] = set()
        for node in reversed(graph):
            is_layer = node.op_type in ("Softmax", "Tanh")
            if not is_layer and self._after_layers.issuperset(node.successors()):
                self._after_layers.add(node)
        after_states: set[Node] = set()  # A head may have a tanh of its own.
        for node in graph:
            reads_states = any(x is not None and x.is_graph_output() for x in node.inputs)
            if reads_states or not after_states.isdisjoint(node.predecessors()):
                after_states.add(node)
        self._after_layers |= after_states

    def _of(self, node: Node) -> str:
        if node.op_type.endswith("Normalization"):
            return _NORM
        if self._activations.isdisjoint(node.outputs):
            return _MASKS
        if node in self._after_layers:
            return _POOLING
        nearby = (node, *(n for p in node.predecessors() for n in (p, *p.predecessors())))
        return _SOFTMAX if any(each.op_type == "Softmax" for each in nearby) else _UNKNOWN

    def listed(self, operators: Iterable[tuple[str, str, Node]]) -> list[dict[str, Any]]:
        """Takes each operator's name, its precision, and the float graph's node that it is of."""
        found: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for name, precision, node in operators:
            found[precision, self._of(node)][name] += 1
        return [
            {"precision": precision, "operators": dict(counts), "reason": reason}
            for (precision, reason), counts in found.items()
        ]
