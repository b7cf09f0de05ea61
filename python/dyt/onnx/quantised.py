"""Writes a simulation's graph as standard ONNX, with QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, fx, nn

from dyt.integer import grids
from dyt.integer.building import MOVES, Builder, aten
from dyt.integer.grids import Range
from dyt.integer.simulation import Simulation
from dyt.integer.tracing import name_of

# Activations are unsigned and weights signed, the one mix that ONNX Runtime is fast with on x86.
_CODES = {8: torch.uint8, 16: torch.uint16}
_LARGEST_BIAS = 2.0**30  # which leaves room for the products in an int32
_OPSET, _OPSET_FOR_16_BITS = 20, 21


class Quantised(nn.Module):
    """For `torch.onnx.export` alone: outside a trace, its operators give zeros."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__()
        self._trace, self.graph = simulation.trace, _Writer(simulation.lowered).graph
        is_wide = any(found.bits > 8 for found in simulation.scales.ranges.values())
        self.opset = _OPSET_FOR_16_BITS if is_wide else _OPSET

    def forward(self, **batch: Tensor) -> Any:
        outputs = self.graph(*(batch[name] for name in self._trace.inputs))
        return self._trace.structure.unflatten(list(outputs))


def unshare_zeros(graph: Any) -> None:
    """ONNX Runtime fails on shared zero points of weights when x64quantprecision is set."""
    for index, node in enumerate(graph):
        if node.op_type == "DequantizeLinear" and node.inputs[2].dtype == ir.DataType.INT8:
            name, zeros = f"zeros_{index}", node.inputs[2].const_value.numpy()
            own = ir.val(name, const_value=ir.tensor(zeros, name=name))
            own.dtype, own.shape = node.inputs[2].dtype, node.inputs[2].shape
            graph.register_initializer(own)
            node.replace_input_with(2, own)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]


def _quantise(x: Tensor, step: Tensor, zero: Tensor) -> Tensor:
    return torch.onnx.ops.symbolic(
        "QuantizeLinear", [x, step, zero], dtype=zero.dtype, shape=x.shape
    )


def _dequantise(codes: Tensor, step: Tensor, zero: Tensor) -> Tensor:
    by_row: dict[str, Any] = {"axis": 0} if step.dim() else {}
    return torch.onnx.ops.symbolic(
        "DequantizeLinear", [codes, step, zero], by_row, dtype=step.dtype, shape=codes.shape
    )


def _as_tensors(found: Range) -> tuple[Tensor, Tensor]:
    return torch.tensor(found.step), torch.tensor(found.zero, dtype=_CODES[found.bits])


class _Writer:
    def __init__(self, lowered: fx.GraphModule) -> None:
        self._lowered, self._new = lowered, Builder()
        self._values: dict[Any, Any] = {}
        self._codes: dict[Any, tuple[Any, Range]] = {}  # of each node that is on a grid
        for node in lowered.graph.nodes:
            if node.op == "output":
                self.graph = self._new.finish(self._value(node.args[0][0]))[0]
            else:
                self._values[node] = self._write(node)

    def _value(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self._values.__getitem__)

    def _write(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            return self._new.input(node.name)
        if node.op == "get_attr":
            return getattr(self._lowered, str(node.target))
        target: Any = node.target
        args, first = (
            self._value(node.args),
            self._codes.get(next(iter(node.all_input_nodes), None)),
        )
        if node.op == "call_module":
            return self._rounded(node, args[0], getattr(self._lowered, target).range)
        if target is grids.stored:
            found = Range(*args[1:])
            codes = (args[0] / found.step).round() + found.zero
            return self._read(node, codes.to(_CODES[found.bits]), found)
        if target is grids.rounded_rows:
            return args[0]
        if target is grids.score_mask:
            codes = self._new.call(aten._to_copy.default, args[0], dtype=torch.uint8)
            return self._read(node, codes, Range(grids.MASK_DEPTH, 1))
        if first and target is grids.rescaled:
            return self._read(
                node, first[0], first[1]._replace(step=first[1].step * float(args[1]))
            )
        if first and target is aten.sym_size.int:  # A runtime would dequantise, just to look.
            return self._new.call(target, first[0], args[1])
        if first and len(args) > 1 and getattr(node.args[1], "target", None) is grids.rounded_rows:
            args = (args[0], *self._layer(args[1], args[2], first[1].step), *args[3:])
        result = self._new.call(target, *args, **self._value(node.kwargs))
        if first and name_of(node) in MOVES:
            if any(name_of(user) == "getitem" for user in node.users):
                self._codes[node] = (None, first[1])
                return result
            return self._rounded(node, result, first[1])
        return result

    def _rounded(self, node: fx.Node, x: Any, found: Range) -> Any:
        return self._read(node, self._new.call(_quantise, x, *_as_tensors(found)), found)

    def _read(self, node: fx.Node, codes: Any, found: Range) -> Any:
        self._codes[node] = (codes, found)
        return self._new.call(_dequantise, codes, *_as_tensors(found))

    def _layer(self, weight: Tensor, bias: Tensor | None, input_step: float) -> tuple[Any, Any]:
        """The weight in int8, and the bias in the int32 of their products."""
        steps = grids.row_steps(weight)
        if bias is not None:
            bias = bias.expand(len(weight))
            steps = steps.maximum(bias.abs().view_as(steps) / (input_step * _LARGEST_BIAS))

        def stored(values: Tensor, step: Tensor, dtype: torch.dtype) -> Any:
            codes, step = (values / step).round().to(dtype).contiguous(), step.flatten()
            return self._new.call(_dequantise, codes, step, torch.zeros_like(step, dtype=dtype))

        matrix = stored(weight, steps, torch.int8)
        if bias is None:
            return matrix, None
        return matrix, stored(bias, steps.flatten() * input_step, torch.int32)
