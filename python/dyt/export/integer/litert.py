"""Has ai-edge-quantizer round a prepared graph, as a .tflite file, and runs that in LiteRT."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, calibrator, qtyping, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from dyt.export.drafts import PRODUCER
from dyt.export.editing import Array, Node
from dyt.export.integer.flatbuffer import DTYPES, SIGNATURE
from dyt.export.integer.leftovers import Reasons
from dyt.export.integer.preparing import Preparation
from dyt.export.integer.translation import Translation

# Sums over a whole row or text, and what divides by them, need more than 8 bits.
_WIDE = {
    *("LayerNormalization", "InstanceNormalization", "ReduceSum", "ReduceMean", "ReduceL2"),
    *("Div", "Clip", "Sqrt", "Reciprocal", "Pow"),
}
_PRECISIONS = {"FLOAT32": "float32", "INT16": "16 bits", "INT32": "int32", "BOOL": "int32"}
_LARGEST_BYTES = 2_000_000_000  # of a flatbuffer


class LiteRtFile:
    """Writes the file, and then runs it on inputs in the ONNX graph's layout and types."""

    def __init__(self, model: Any, preparation: Preparation, path: Path) -> None:
        size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
        if size > _LARGEST_BYTES:
            raise ValueError(
                f"LiteRT takes 2 GB of float weights, and this model has {size / 1e9:.1f}"
            )
        translation = self._translation = Translation(model.graph, PRODUCER)
        self._open(translation.content)
        quantiser = Quantizer(translation.content, recipe.static_wi8_ai8())
        wide = _wide_nodes(model.graph, preparation)
        if names := [re.escape(name) for name, node in translation.nodes.items() if node in wide]:
            everything = qtyping.TFLOperationName.ALL_SUPPORTED
            quantiser.add_static_config(f"^({'|'.join(names)});", everything, 16, 8)
        ranges = self._ranges(quantiser, model.graph, preparation)
        result = quantiser.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
        path.write_bytes(content := bytes(result.quantized_model))
        self._open(content)
        self.leftovers = Reasons(model.graph).listed(self._not_in_8_bits(content))
        outputs = self._runner.get_output_details()
        self._outputs = {value.name: outputs[value.name] for value in model.graph.outputs}
        sides = {"inputs": self._runner.get_input_details(), "outputs": self._outputs}
        self.ports = {
            side: {k: _described(v) for k, v in ports.items()} for side, ports in sides.items()
        }

    def _open(self, content: bytes) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=torch.get_num_threads())
        self._runner = self._interpreter.get_signature_runner(SIGNATURE)

    def _fed(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        fed = {}
        for name, port in self._runner.get_input_details().items():
            x = inputs[name].transpose(self._translation.input_orders[name])
            step, zero = port["quantization"]
            if step:
                limits = np.iinfo(port["dtype"])
                x = np.clip(np.round(x / step) + zero, limits.min, limits.max)
            fed[name] = x.astype(port["dtype"], order="C")
        return fed

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        found, outputs = self._runner(**self._fed(inputs)), []
        for name, port in self._outputs.items():
            step, zero = port["quantization"]
            outputs.append((found[name].astype(DTYPES["f"]) - zero) * step if step else found[name])
        return outputs

    def _ranges(self, quantiser: Any, graph: Any, preparation: Preparation) -> dict[str, Any]:
        """The quantiser's own ranges are moving averages, which clip."""
        translation, manager = self._translation, recipe_manager.RecipeManager()
        manager.load_quantization_recipe(quantiser.get_quantization_recipe())
        observer = calibrator.Calibrator(
            translation.content, torch.get_num_threads(), qsv_update_func=qsv_utils.min_max_update
        )
        observer.calibrate({SIGNATURE: list(map(self._fed, preparation.batches))}, manager)
        ranges: dict[str, Any] = observer.get_model_qsvs()
        for value in (value for node in graph for value in node.outputs):
            name = translation.name_of(value)
            if name in ranges and translation.nodes.get(str(name)) is value.producer():
                ranges[name] = {
                    k: np.clip(x, *preparation.limits(value)) for k, x in ranges[name].items()
                }
        return ranges | {
            name: ranges[source] for name, source in translation.sources.items() if source in ranges
        }

    def _not_in_8_bits(self, content: bytes) -> Iterator[tuple[str, str, Node]]:
        model = schema.ModelT.InitFromPackedBuf(content)
        graph = model.subgraphs[0]
        types, operators = (
            {v: k for k, v in vars(each).items()}
            for each in (schema.TensorType, schema.BuiltinOperator)
        )
        for operator in graph.operators:
            name = operators[model.operatorCodes[operator.opcodeIndex].builtinCode]
            output = graph.tensors[operator.outputs[0]]
            node = self._translation.nodes.get(output.name.decode())
            precision = _PRECISIONS.get(types[output.type])
            if precision and node is not None and name not in ("QUANTIZE", "DEQUANTIZE", "RESHAPE"):
                yield name, precision, node


def _wide_nodes(graph: Any, preparation: Preparation) -> set[Node]:
    wide = {node for node in graph if node.op_type in _WIDE}
    for shares in preparation.wide_shares:
        wide |= {shares.producer(), *shares.consumers()}
    return wide


def _described(port: dict[str, Any]) -> dict[str, Any]:
    step, zero = port["quantization"]
    described = {"dtype": np.dtype(port["dtype"]).name, "shape": port["shape"].tolist()}
    return described | ({"scale": float(step), "zero_point": int(zero)} if step else {})
