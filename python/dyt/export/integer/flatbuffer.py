"""Writes the core's operators in LiteRT's file format."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from dyt._core import export as core
from dyt.export.drafts import PRODUCER

SIGNATURE = "serving_default"
# The name of an operator's options, where it is not that of the operator.
_OPTIONS = {
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{"BATCH_MATMUL": "BatchMatMul", "CONV_2D": "Conv2D"},
}


def serialised(model: core.LiteRtModel) -> bytes:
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
    file.signatureDefs = [schema.SignatureDefT(*ports, signatureKey=SIGNATURE)]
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
