"""Rewrites an int8 file of `dyt export`, with fixed sizes, as a LiteRT (TensorFlow Lite) model.

    python studies/int8/litert.py model.onnx model.tflite

It keeps every code and scale, where general converters calibrate again. It knows the operators of
BERT-like encoders, and stops at the first output. Token ids become int32 inputs, and the attention
mask an int8 one: -127 where a token may look, and -128 where it may not.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir
from ai_edge_litert import schema_py_generated as schema

_PLAIN = {"Add": "ADD", "Mul": "MUL", "Tanh": "TANH", "Gelu": "GELU", "MatMul": "BATCH_MATMUL"}
_OPTIONS = {
    **{name: f"{name.title()}Options" for name in ("ADD", "MUL", "SUB", "GELU", "GATHER")},
    "BATCH_MATMUL": "BatchMatMulOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "MEAN": "ReducerOptions",
    "SOFTMAX": "SoftmaxOptions",
}
# A new scale for an operator's output takes one for these of its inputs.
_SCALED_INPUTS = {
    **dict.fromkeys(("RESHAPE", "TRANSPOSE", "GATHER"), (0,)),
    **{"ADD": (0, 1), "MUL": (1,), "FULLY_CONNECTED": (1, 2)},
}


@dataclass(eq=False)
class Tensor:
    shape: list[int]
    scale: Any = None  # None for int32 indices
    zero: Any = 0
    data: Any = None
    name: str = ""
    operator: str | None = None  # that gives it
    inputs: list[Tensor] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    def rescale(self, factor: float) -> None:
        """LiteRT gives a tensor one scale, so a reader's factor goes back into the weights."""
        self.scale = self.scale * factor
        for index in _SCALED_INPUTS[self.operator] if self.operator else ():
            self.inputs[index].rescale(factor)


def _integers(values: Any) -> Tensor:
    data = np.array(values, np.int32)
    return Tensor(list(data.shape), data=data)


def _constant(value: Any) -> Any:
    found = ir.convenience.get_const_tensor(value)
    return None if found is None else found.numpy()


def _coded(node: Any) -> Tensor:
    """With the shape and the scale of a QuantizeLinear or a DequantizeLinear."""
    scale, zero = map(_constant, node.inputs[1:])
    zero = zero.astype(np.int64) - 128 * (zero.dtype == np.uint8)
    return Tensor(list(node.outputs[0].shape), scale, zero)


class Reader:
    def __init__(self) -> None:
        self._known: dict[Any, Tensor] = {}

    def dequantised(self, value: Any) -> Tensor:
        node = value.producer()
        if node.op_type != "DequantizeLinear":
            raise SystemExit(f"{node.op_type} is not in int8")
        codes, wanted = node.inputs[0], _coded(node)
        if (data := _constant(codes)) is not None:
            is_unsigned = data.dtype == np.uint8
            return replace(wanted, data=(data ^ 128).view(np.int8) if is_unsigned else data)
        if codes not in self._known:
            source = codes.producer()
            self._known[codes] = replace(wanted, name="mask")
            if source.op_type == "QuantizeLinear":
                self._known[codes] = self._computed(source.inputs[0].producer(), _coded(source))
            if (factor := wanted.scale / self._known[codes].scale) != 1:
                if len(codes.uses()) > 1:
                    raise SystemExit("a tensor is read at two scales, as a pre-norm stream is")
                self._known[codes].rescale(factor)
        return self._known[codes]

    def _computed(self, node: Any, out: Tensor) -> Tensor:
        if node.op_type == "DequantizeLinear":  # where the exporter dropped an idle Reshape
            return self.dequantised(node.outputs[0])
        kind, x = node.op_type, self.dequantised(node.inputs[0])

        def made(operator: str, *inputs: Tensor, **options: Any) -> Tensor:
            return replace(out, operator=operator, inputs=list(inputs), options=options)

        if kind in _PLAIN or kind == "Gemm":
            others = map(self.dequantised, node.inputs[1:])
            return made(_PLAIN.get(kind, "FULLY_CONNECTED"), x, *others)
        if kind == "Softmax":
            return made("SOFTMAX", x, beta=1.0)
        if kind == "Reshape":
            return made("RESHAPE", x, _integers(out.shape))
        if kind == "Transpose":
            return made("TRANSPOSE", x, _integers(node.attributes["perm"].value))
        if kind == "Gather" and (rows := _constant(node.inputs[1])) is not None:
            return replace(out, data=x.data[rows])
        if kind == "Gather":
            return made("GATHER", x, Tensor(out.shape[:-1], name=node.inputs[1].name))
        if kind == "LayerNormalization":
            return _norm(x, out)
        raise SystemExit(f"this script does not know {kind}")


def _norm(x: Tensor, out: Tensor) -> Tensor:
    """The cheapest form, all in int8 and with no epsilon. Its scales serve only to time it."""

    def step(operator: str, shape: list[int], *inputs: Tensor) -> Tensor:
        options = {"keepDims": True} if operator == "MEAN" else {}
        return Tensor(shape, x.scale, operator=operator, inputs=list(inputs), options=options)

    column, axis = [*x.shape[:-1], 1], _integers([len(x.shape) - 1])
    centred = step("SUB", x.shape, x, step("MEAN", column, x, axis))
    variance = step("MEAN", column, step("MUL", x.shape, centred, centred), axis)
    return replace(out, operator="MUL", inputs=[centred, step("RSQRT", column, variance)])


class Writer:
    def __init__(self) -> None:
        self.graph = schema.SubGraphT(tensors=[], inputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )
        self._indices: dict[Tensor, int] = {}
        self._operators: list[str] = []

    def add(self, tensor: Tensor) -> int:
        if tensor not in self._indices:
            inputs = list(map(self.add, tensor.inputs))
            index = self._indices[tensor] = len(self.graph.tensors)
            self.graph.tensors.append(self._describe(tensor, tensor.name or f"tensor_{index}"))
            if tensor.operator:
                self.graph.operators.append(self._operator(tensor, tensor.operator, inputs, index))
            elif tensor.data is None:
                self.graph.inputs.append(index)
        return self._indices[tensor]

    def _describe(self, tensor: Tensor, name: str) -> Any:
        is_wide = tensor.scale is None or getattr(tensor.data, "dtype", None) == np.int32
        kind = schema.TensorType.INT32 if is_wide else schema.TensorType.INT8
        described = schema.TensorT(shape=tensor.shape, type=kind, name=name)
        if tensor.scale is not None:
            described.quantization = schema.QuantizationParametersT(
                scale=np.ravel(tensor.scale).tolist(), zeroPoint=np.ravel(tensor.zero).tolist()
            )
        if tensor.data is not None:
            described.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(tensor.data.tobytes(), "B")))
        return described

    def _operator(self, tensor: Tensor, name: str, inputs: list[int], output: int) -> Any:
        if name not in self._operators:
            self._operators.append(name)
            code = getattr(schema.BuiltinOperator, name)
            self.model.operatorCodes.append(
                schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
            )
        operator = schema.OperatorT(self._operators.index(name), inputs, [output])
        if options := _OPTIONS.get(name):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = getattr(schema, f"{options}T")(**tensor.options)
        return operator


def convert(source: Path, target: Path) -> None:
    sys.setrecursionlimit(20_000)  # Both walks go as deep as the model.
    writer = Writer()
    writer.graph.outputs = [writer.add(Reader().dequantised(ir.load(source).graph.outputs[0]))]
    builder = flatbuffers.Builder(0)
    builder.Finish(writer.model.Pack(builder), b"TFL3")
    target.write_bytes(builder.Output())


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
