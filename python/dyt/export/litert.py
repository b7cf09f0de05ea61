"""Writes a prepared graph as a .tflite file, has ai-edge-quantizer round it, and runs it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, calibrator, qtyping, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from dyt._core import export as core
from dyt.export.drafts import PRODUCER
from dyt.export.editing import CoreGraph
from dyt.export.preparing import Preparation

_PRECISIONS = {"FLOAT32": "float32", "INT16": "16 bits", "INT32": "int32", "BOOL": "int32"}
_LARGEST_BYTES = 2_000_000_000  # of a flatbuffer
_SIGNATURE = "serving_default"
# The name of an operator's options, where it is not that of the operator.
_OPTIONS = {
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{"BATCH_MATMUL": "BatchMatMul", "CONV_2D": "Conv2D"},
}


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
        self._open(content := _serialised(self._translated))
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
        self._runner = self._interpreter.get_signature_runner(_SIGNATURE)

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
        observer.calibrate({_SIGNATURE: list(map(self._fed, preparation.batches))}, manager)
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


def _serialised(model: core.LiteRtModel) -> bytes:
    names = list(dict.fromkeys(operator.name for operator in model.operators))
    graph = schema.SubGraphT(tensors=[], name="main")
    graph.operators = [_operator(each, names.index(each.name)) for each in model.operators]
    file = schema.ModelT(3, list(map(_code, names)), [graph], PRODUCER, [schema.BufferT()])
    for tensor in model.tensors:
        dtype = getattr(schema.TensorType, tensor.dtype.upper())
        graph.tensors.append(schema.TensorT(tensor.shape, dtype, name=tensor.name, hasRank=True))
        if tensor.values is not None:
            graph.tensors[-1].buffer = len(file.buffers)
            values = np.ascontiguousarray(tensor.values, tensor.dtype)
            file.buffers.append(schema.BufferT(values.ravel().view(np.uint8)))
    sides = model.inputs, model.outputs
    graph.inputs, graph.outputs = ([tensor for _, tensor in side] for side in sides)
    ports = ([schema.TensorMapT(*port) for port in side] for side in sides)
    file.signatureDefs = [schema.SignatureDefT(*ports, signatureKey=_SIGNATURE)]
    builder = flatbuffers.Builder(0)
    builder.Finish(file.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _code(name: str) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    oldest = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(oldest, builtinCode=code)


def _operator(given: core.Operator, code: int) -> Any:
    operator = schema.OperatorT(code, given.inputs, [given.output])
    kind = f"{_OPTIONS.get(given.name, given.name.title().replace('_', ''))}Options"
    if hasattr(schema.BuiltinOptions, kind) and given.name != "RESHAPE":
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        operator.builtinOptions = getattr(schema, f"{kind}T")(**given.options)
    return operator
