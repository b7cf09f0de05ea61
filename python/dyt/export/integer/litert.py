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

from dyt._core import export as core
from dyt.export.editing import CoreGraph
from dyt.export.integer.flatbuffer import SIGNATURE, serialised
from dyt.export.integer.preparing import Preparation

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
        graph = CoreGraph(model)
        self._translated = core.LiteRtModel(graph, preparation.result)
        self._open(content := serialised(self._translated))
        quantiser = Quantizer(content, recipe.static_wi8_ai8())
        if names := [re.escape(x.name) for x in self._translated.tensors if x.is_wide]:
            everything = qtyping.TFLOperationName.ALL_SUPPORTED
            quantiser.add_static_config(f"^({'|'.join(names)});", everything, 16, 8)
        ranges = self._ranges(quantiser, content, preparation)
        result = quantiser.quantize(ranges, enable_progress_bar=False, enable_progress_report=False)
        path.write_bytes(content := bytes(result.quantized_model))
        self._open(content)
        self.leftovers = core.explain_leftovers(graph, list(self._not_in_8_bits(content)))
        outputs = self._runner.get_output_details()
        self._outputs = {value.name: outputs[value.name] for value in model.graph.outputs}
        sides = {"inputs": self._runner.get_input_details(), "outputs": self._outputs}
        self.ports = {
            side: {k: _described(v) for k, v in ports.items()} for side, ports in sides.items()
        }

    def _open(self, content: bytes) -> None:
        self._interpreter = Interpreter(model_content=content, num_threads=torch.get_num_threads())
        self._runner = self._interpreter.get_signature_runner(SIGNATURE)

    def _fed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        fed = {}
        for name, port in self._runner.get_input_details().items():
            x = inputs[name].transpose(self._translated.input_orders[name])
            step, zero = port["quantization"]
            if step:
                limits = np.iinfo(port["dtype"])
                x = np.clip(np.round(x / step) + zero, limits.min, limits.max)
            fed[name] = x.astype(port["dtype"], order="C")
        return fed

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        found, outputs = self._runner(**self._fed(inputs)), []
        for name, port in self._outputs.items():
            step, zero = port["quantization"]
            outputs.append((found[name].astype(np.float32) - zero) * step if step else found[name])
        return outputs

    def _ranges(self, quantiser: Any, content: bytes, preparation: Preparation) -> dict[str, Any]:
        """The quantiser's own ranges are moving averages, which clip."""
        manager = recipe_manager.RecipeManager()
        manager.load_quantization_recipe(quantiser.get_quantization_recipe())
        observer = calibrator.Calibrator(
            content, torch.get_num_threads(), qsv_update_func=qsv_utils.min_max_update
        )
        observer.calibrate({SIGNATURE: list(map(self._fed, preparation.batches))}, manager)
        ranges: dict[str, Any] = observer.get_model_qsvs()
        for tensor in self._translated.tensors:
            if tensor.source in ranges:
                ranges[tensor.name] = ranges[tensor.source]
            elif tensor.node and (seen := ranges.get(tensor.name)):
                ranges[tensor.name] = {end: np.clip(x, *tensor.limits) for end, x in seen.items()}
        return ranges

    def _not_in_8_bits(self, content: bytes) -> Iterator[tuple[str, str, str]]:
        model = schema.ModelT.InitFromPackedBuf(content)
        graph, nodes = model.subgraphs[0], {x.name: x.node for x in self._translated.tensors}
        types, operators = (
            {v: k for k, v in vars(each).items()}
            for each in (schema.TensorType, schema.BuiltinOperator)
        )
        for operator in graph.operators:
            name = operators[model.operatorCodes[operator.opcodeIndex].builtinCode]
            output = graph.tensors[operator.outputs[0]]
            node = nodes.get(output.name.decode())
            precision = _PRECISIONS.get(types[output.type])
            if precision and node and name not in ("QUANTIZE", "DEQUANTIZE", "RESHAPE"):
                yield name, precision, node


def _described(port: dict[str, Any]) -> dict[str, Any]:
    step, zero = port["quantization"]
    described = {"dtype": np.dtype(port["dtype"]).name, "shape": port["shape"].tolist()}
    return described | ({"scale": float(step), "zero_point": int(zero)} if step else {})
