"""Lists the operators of a quantised file that do not run in 8 bits."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from onnxscript import ir

_IN, _OUT = "DequantizeLinear", "QuantizeLinear"
_NORM = "a norm that was kept needs a sum of squares and a square root"
_POOLING = "they come after the last integer operator, as pooling does"
_UNKNOWN = "dyt has no integer form of them"
_SOFTMAX = "attention is spread over so many tokens that 8 bits would round it away"


def leftovers(graph: Any) -> list[dict[str, Any]]:
    """For each reason: the `precision`, and a count of the `operators` of each kind.

    Arithmetic on sizes and masks is in wider integers, and is not listed.
    """
    leads_to_integers: set[Any] = set()
    for node in reversed(graph):
        if node.op_type == _OUT or not leads_to_integers.isdisjoint(node.successors()):
            leads_to_integers.add(node)
    found: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for node in graph:
        if node.op_type in (_IN, _OUT, "Constant", "Shape") or not _real(node.outputs):
            continue
        sources = [value.producer() for value in _real(node.inputs)]
        readers = [use.node for value in _real(node.outputs) for use in value.uses()]
        is_coded = sources and readers and all(n and n.op_type == _IN for n in sources)
        if node.op_type.endswith("Normalization"):
            found["float32", _NORM][node.op_type] += 1
        elif not is_coded or any(reader.op_type != _OUT for reader in readers):
            found["float32", _UNKNOWN if node in leads_to_integers else _POOLING][node.op_type] += 1
        elif any(n.inputs[2].dtype == ir.DataType.UINT16 for n in (*sources, *readers)):
            found["16 bits", _SOFTMAX][node.op_type] += 1
    return [
        {"precision": precision, "operators": dict(counts), "reason": reason}
        for (precision, reason), counts in found.items()
    ]


def _real(values: Any) -> list[Any]:
    return [x for x in values if x is not None and x.dtype and x.dtype.is_floating_point()]
