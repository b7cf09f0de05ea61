"""Has ONNX Runtime's quantiser write a prepared graph with QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from dyt.export import opsets
from dyt.export.comparison import open_session, ports_of
from dyt.export.drafts import weights_of
from dyt.export.editing import Editor, Node, Value, attribute, constant, is_real, made_by
from dyt.export.integer.attention import MASKED
from dyt.export.integer.leftovers import Reasons, activations_in
from dyt.export.integer.observing import observed
from dyt.export.integer.preparing import Preparation
from dyt.export.torch_export import save

_IN, _OUT = "DequantizeLinear", "QuantizeLinear"
_OPSET_FOR_16_BITS = 21
_HAVE_INTEGER_FORMS = {
    *("Conv", "Gemm", "MatMul", "Add", "Sub", "Mul", "Softmax", "Tanh", "Sigmoid", "Erf", "Gelu"),
    *("Relu", "Clip", "Concat", "Expand", "Flatten", "Gather", "Pad", "Reshape", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}


class QdqFile:
    """Writes the file, and then runs it in a session with the default options."""

    def __init__(self, model: Any, preparation: Preparation, path: Path, opset: int | None) -> None:
        is_wide = bool(preparation.wide_shares) and (opset or opsets.NEWEST) >= _OPSET_FOR_16_BITS
        if is_wide:
            opsets.convert(model, _OPSET_FOR_16_BITS)
        quantised = _quantised(model, preparation, preparation.wide_shares if is_wide else [])
        Editor(quantised).apply(_shape_of_codes, _look_up_codes)
        nodes = {node.name: node for node in model.graph}
        found = _not_in_8_bits(quantised.graph)
        self.leftovers = Reasons(model.graph).listed(
            (n.op_type, p, nodes[n.name]) for n, p in found
        )
        if opset is not None:
            opsets.convert(quantised, opset)
        weights_of(path).unlink(missing_ok=True)
        save(quantised, path)
        self._session = open_session(path)
        self.ports = ports_of(self._session)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        return list(self._session.run(None, dict(inputs)))


def _quantised(model: Any, preparation: Preparation, wide: list[Value]) -> Any:
    activations = activations_in(model.graph)
    nodes = [
        node
        for node in model.graph
        if node.op_type in _HAVE_INTEGER_FORMS and node.outputs[0] in activations
    ]
    values = {x: None for n in nodes for x in (*n.inputs, *n.outputs) if is_real(x)}
    ranges = _ranges(model, [x for x in values if constant(x) is None], preparation)
    # What still has a mask in it stays in floating point.
    nodes = [
        n for n in nodes if all(ranges.get(x, [0])[0] > MASKED for x in (*n.inputs, *n.outputs))
    ]
    options = {
        "TensorQuantOverrides": {x.name: [{"quant_type": QuantType.QInt16}] for x in wide},
        "ForceQuantizeNoInputCheck": True,
        "QDQKeepRemovableActivations": True,
    }
    named = {x.name: tuple(np.array(end, np.float32) for end in ends) for x, ends in ranges.items()}
    quantiser = QDQQuantizer(
        ir.to_proto(model),
        per_channel=True,
        # On x86 without VNNI, two products are summed in 16 bits, and weights past 64 overflow.
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, named),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list(_HAVE_INTEGER_FORMS),
        extra_options=options,
    )
    return ir.from_proto(quantiser.quantize_model())


def _ranges(model: Any, values: list[Value], preparation: Preparation) -> dict[Value, Any]:
    def ends(editor: Editor, x: Value) -> list[Value]:
        return [editor.add(kind, x, keepdims=0) for kind in ("ReduceMin", "ReduceMax")]

    found = zip(values, observed(model, values, ends, preparation.batches), strict=True)
    return {
        x: np.clip([min(lows), max(highs)], *preparation.limits(x)) for x, (lows, highs) in found
    }


def _shape_of_codes(editor: Editor, node: Node) -> Value | None:
    """A runtime would dequantise a whole tensor, just to see its shape."""
    source = node.op_type == "Shape" and made_by(node.inputs[0], _IN)
    return editor.like(node, source.inputs[0]) if source else None


def _look_up_codes(editor: Editor, node: Node) -> Value | None:
    """Or ONNX Runtime would dequantise the whole table in each pass. Its rows have its scale."""
    lookup = node.op_type == _OUT and made_by(node.inputs[0], "Gather")
    source = lookup and made_by(lookup.inputs[0], _IN)
    if not source or constant(source.inputs[0]) is None:
        return None
    if any(
        constant(a) != constant(b) for a, b in zip(source.inputs[1:], node.inputs[1:], strict=True)
    ):
        return None
    axis = attribute(lookup, "axis", 0)
    return editor.add("Gather", source.inputs[0], lookup.inputs[1], like=node.outputs[0], axis=axis)


def _not_in_8_bits(graph: Any) -> Iterator[tuple[Node, str]]:
    """Arithmetic on sizes and indices is in wider integers, and is not listed."""
    for node in graph:
        if node.op_type in (_IN, _OUT, "Constant", "Shape") or not any(map(is_real, node.outputs)):
            continue
        sources = [made_by(value, _IN) for value in filter(is_real, node.inputs)]
        users = [user for value in filter(is_real, node.outputs) for user in value.consumers()]
        if not (sources and users and all(sources)) or any(n.op_type != _OUT for n in users):
            yield node, "float32"
        elif any(n.inputs[2].dtype == ir.DataType.INT16 for n in (*sources, *users)):
            yield node, "16 bits"
