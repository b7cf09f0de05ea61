"""Writes LiteRT's file format, one operator at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SIGNATURE = "serving_default"
_TYPES = {"f": "FLOAT32", "i": "INT32", "b": "BOOL"}
DTYPES: dict[str, Any] = {"f": np.float32, "i": np.int32, "b": np.bool_}
# The name of an operator's options, where it is not that of the operator.
_OPTIONS = {
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{"BATCH_MATMUL": "BatchMatMul", "CONV_2D": "Conv2D"},
}


@dataclass(frozen=True)
class Tensor:
    index: int
    shape: tuple[int, ...]
    kind: str  # as numpy's: f, i or b


class Builder:
    def __init__(self, producer: str) -> None:
        self._graph = schema.SubGraphT(tensors=[], operators=[], name="main")
        self._model = schema.ModelT(
            version=3,
            operatorCodes=[],
            subgraphs=[self._graph],
            description=producer,
            buffers=[schema.BufferT()],
        )
        self._operators: list[str] = []

    def tensor(self, name: str, shape: Sequence[int], kind: str) -> Tensor:
        dtype = getattr(schema.TensorType, _TYPES[kind])
        self._graph.tensors.append(schema.TensorT(list(shape), dtype, name=name, hasRank=True))
        return Tensor(len(self._graph.tensors) - 1, tuple(shape), kind)

    def constant(self, values: Any) -> Tensor:
        array = np.asarray(values)
        kind = array.dtype.kind
        tensor = self.tensor(f"constant:{len(self._graph.tensors)}", array.shape, kind)
        self._graph.tensors[-1].buffer = len(self._model.buffers)
        data = np.frombuffer(array.astype(DTYPES[kind]).tobytes(), np.uint8)
        self._model.buffers.append(schema.BufferT(data))
        return tensor

    def add(self, name: str, inputs: Sequence[Any], output: Tensor, **options: Any) -> Tensor:
        """Inputs that are not tensors become constants."""
        if name not in self._operators:
            self._operators.append(name)
            code = getattr(schema.BuiltinOperator, name)
            oldest = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            self._model.operatorCodes.append(schema.OperatorCodeT(oldest, builtinCode=code))
        given = [(x if isinstance(x, Tensor) else self.constant(x)).index for x in inputs]
        operator = schema.OperatorT(self._operators.index(name), given, [output.index])
        kind = f"{_OPTIONS.get(name, name.title().replace('_', ''))}Options"
        if hasattr(schema.BuiltinOptions, kind) and name != "RESHAPE":
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = getattr(schema, f"{kind}T")(**options)
        self._graph.operators.append(operator)
        return output

    def finish(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
        ports = [
            [schema.TensorMapT(name, tensor.index) for name, tensor in side.items()]
            for side in (inputs, outputs)
        ]
        self._graph.inputs, self._graph.outputs = ([x.tensorIndex for x in side] for side in ports)
        self._model.signatureDefs = [schema.SignatureDefT(*ports, signatureKey=SIGNATURE)]
        builder = flatbuffers.Builder(0)
        builder.Finish(self._model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
