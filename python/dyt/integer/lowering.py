"""Rewrites a traced model, operator by operator, as integer hardware would run it."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from dyt.integer import grids
from dyt.integer.boosts import Boost, stream_under, streams_in
from dyt.integer.building import MOVES, Builder, Late, added, aten
from dyt.integer.grids import TABLE_LIMITS, Grid, Probabilities, Scores
from dyt.integer.tracing import Trace, is_float, name_of, shape_of

_ARITHMETIC = {"add", "sub", "mul", "matmul", "bmm", "cat", "mean"}


def lower(
    trace: Trace, boosts: Mapping[str, Boost], trained: Container[Tensor]
) -> tuple[fx.GraphModule, dict[str, Grid]]:
    """A graph that gives the model's outputs and each DyT's, and its grids by their names.

    It follows changes to the `trained` parameters, and keeps the present values of all others.
    """
    builder = Builder()
    lowering = _Lowering(trace, boosts, trained, builder)
    outputs = lowering.value(trace.graph.output_node().args[0])
    return builder.finish((outputs, lowering.layer_outputs()))


class _Lowering:
    """A method `_on_NAME` lowers the operator NAME, or returns None to leave it to the default."""

    def __init__(
        self,
        trace: Trace,
        boosts: Mapping[str, Boost],
        trained: Container[Tensor],
        builder: Builder,
    ) -> None:
        self._trained = trained
        self._trace, self._boosts, self._new = trace, boosts, builder
        self._values: dict[Any, Any] = {}
        self._factors: dict[fx.Node, tuple[Any, Any]] = {}  # a boost's, and their inverses
        for stream in streams_in(trace):
            factor = boosts[trace.names[stream.tanhs[0]]].factor.to(trace.device)
            both = (factor, 1 / factor)
            self._factors |= dict.fromkeys([*stream.sums, *stream.tanhs], both)
        for node in trace.graph.nodes:
            if node.op != "output":
                self._at, self._name = node, trace.names.get(node, "")
                self._values[node] = self._lower(node)

    def value(self, argument: Any) -> Any:
        """What nodes of the trace give, with everything applied."""
        return fx.node.map_arg(argument, lambda node: self._new.applied(self._values[node]))

    def layer_outputs(self) -> list[Any]:
        """For a loss to look at. They add no operator that would need a grid."""
        found = (self._values[node] for node in self._trace.layers)
        return [
            added(y.x if y.gain is None else y.x * y.gain, y.offset) if isinstance(y, Late) else y
            for y in found
        ]

    def _lower(self, node: Any) -> Any:
        if (tensor := self._trace.tensors.get(node)) is not None:
            return self._new.variable(tensor) if tensor in self._trained else tensor.detach()
        if node.op == "placeholder":
            return self._new.input(node.name)
        name = name_of(node)
        if node in self._trace.names:
            rule = getattr(self, f"_on_{name}", None)
            if rule and (found := rule(*node.args, **node.kwargs)) is not None:
                is_shared = isinstance(found, Late) and found.is_layer and len(node.users) > 1
                return self._new.applied(found) if is_shared else found
            if name in _ARITHMETIC or name in TABLE_LIMITS:
                operands = fx.node.map_arg(node.args, self._operand)
                return self._compute(node.target, *operands, **self.value(node.kwargs))
        args = self.value(node.args)
        given = self.value(node.all_input_nodes)
        if node in self._trace.constants and not any(isinstance(x, fx.Proxy) for x in given):
            return node.target(*args, **self.value(node.kwargs))
        call = self._new.coded if name in MOVES and self._new.is_coded(args[0]) else self._new.call
        return call(node.target, *args, **self.value(node.kwargs))

    def _compute(self, target: Any, *args: Any, kind: type[Grid] = Grid, **kwargs: Any) -> Any:
        return self._new.on_grid(self._new.call(target, *args, **kwargs), self._name, kind)

    def _operand(self, node: Any) -> Any:
        """As `value`, and on a grid."""
        if not is_float(node):
            return self.value(node)
        if node in self._trace.constants:
            return self._new.constant(self.value(node))
        return self._new.on_grid(self.value(node), self._trace.names.get(node, node.name))

    def _late(self, node: Any) -> Late:
        found = self._values[node]
        return found if isinstance(found, Late) else self._after(self._operand(node))

    def _after(self, x: Any, **parts: Any) -> Late:
        return Late(x, self._name, shape_of(self._at), **parts)

    def _are_constant(self, *nodes: Any) -> bool:
        return all(node is None or node in self._trace.constants for node in nodes)

    def _on_linear(self, x: fx.Node, weight: fx.Node, bias: fx.Node | None = None) -> Any:
        if not self._are_constant(weight, bias):
            return None
        return self._linear(x, self.value(weight), self.value(bias))

    def _on_addmm(self, bias: fx.Node, x: fx.Node, weight: fx.Node, **factors: Any) -> Any:
        if factors or len(shape_of(bias)) != 1 or not self._are_constant(weight, bias):
            return None
        return self._linear(x, self.value(weight).t(), self.value(bias))

    def _linear(self, x: fx.Node, matrix: Any, bias: Any) -> Late:
        late = self._late(x)
        if late.is_layer:
            late = self._after(self._new.applied(late))
        if late.offset is not None:
            bias = added(bias, (matrix * late.offset).sum(-1))
        matrix = matrix if late.gain is None else matrix * late.gain
        return self._after(late.x, matrix=matrix, offset=bias)

    def _on_conv2d(self, x: fx.Node, weight: fx.Node, bias: Any = None, *rest: Any) -> Any:
        if not self._are_constant(weight, bias):
            return None
        rounded = self._new.call(grids.rounded_rows, self.value(weight))
        return self._compute(self._at.target, self._operand(x), rounded, self.value(bias), *rest)

    _on_conv1d = _on_conv2d

    def _on_embedding(self, table: fx.Node, ids: fx.Node, *_: Any) -> Any:
        if not self._are_constant(table):
            return None
        return self._after(self.value(ids), table=self.value(table))

    def _with_constant(self, a: Any, b: Any) -> tuple[Any, Any] | None:
        """The activation and the other operand, if that is a constant along the last axis."""
        for x, constant in ((a, b), (b, a)):
            if not is_float(x) or x in self._trace.constants or not shape_of(x):
                continue
            if isinstance(constant, (int, float)):
                return x, torch.tensor([float(constant)], device=self._trace.device)
            if constant in self._trace.constants and _fits_last_axis(constant, x):
                return x, self.value(constant).flatten()
        return None

    def _on_mul(self, a: Any, b: Any) -> Any:
        if (found := self._with_constant(a, b)) is None:
            return None
        x, factor = found
        number = b if x is a else a
        if isinstance(number, fx.Node):
            tensor = self._trace.tensors.get(number)
            number = tensor.item() if tensor is not None and tensor.numel() == 1 else 0
        if number > 0 and not isinstance(self._values[x], Late):
            return self._new.coded(grids.rescaled, self._operand(x), factor)
        return self._late(x).times(factor)

    def _on_div(self, a: Any, b: Any, **rounding: Any) -> Any:
        return self._on_mul(a, 1 / b) if isinstance(b, (int, float)) and not rounding else None

    def _on_add(self, a: Any, b: Any, **alpha: Any) -> Any:
        if alpha:
            return None
        if found := self._with_constant(a, b):
            return self._late(found[0]).plus(found[1])
        if self._at not in self._factors:
            return None
        terms = [self._boosted(term) for term in (a, b)]
        for first, second in ((0, 1), (1, 0)):  # A layer's bias takes the other term's offset.
            layer, other = terms[first], terms[second]
            if isinstance(layer, Late) and isinstance(other, Late) and layer.matrix is not None:
                terms[first], terms[second] = layer.plus(other.offset), replace(other, offset=None)
        total = self._compute(aten.add.Tensor, *map(self._new.applied, terms))
        return self._after(total, gain=self._factors[self._at][1])

    def _boosted(self, node: Any) -> Any:
        factor, inverse = self._factors[self._at]
        if node in self._trace.constants:
            return self._new.constant(self.value(node) * factor)
        late = self._late(node)
        scaled = late.times(factor)
        return replace(scaled, gain=None) if late.gain is inverse else scaled

    def _on_tanh(self, u: Any) -> Any:
        if self._at not in self._factors:
            return None
        x = self._new.applied(self._boosted(stream_under(self._at, self._trace)))
        scaled = self._new.coded(grids.rescaled, x, self.value(u.args[1]))
        y = self._compute(aten.tanh.default, scaled)
        return self._after(y, gain=self._boosts[self._name].gain.to(self._trace.device))

    def _on_silu(self, x: fx.Node) -> Any:
        coded = self._operand(x)
        return self._compute(aten.mul.Tensor, coded, self._compute(aten.sigmoid.default, coded))

    def _on_layer_norm(
        self, x: fx.Node, shape: Any, weight: Any = None, bias: Any = None, *rest: Any
    ) -> Any:
        """A norm that is left stays in floating point. Its weight and bias fold as a DyT's do."""
        if len(shape) != 1 or not self._are_constant(weight, bias):
            return None
        bare = self._compute(aten.layer_norm.default, self._operand(x), shape, None, None, *rest)
        return self._after(bare, gain=self.value(weight), offset=self.value(bias))

    def _on_softmax(self, x: fx.Node, axis: int, *_: Any, **__: Any) -> Any:
        return self._compute(aten.softmax.int, self._operand(x), axis, kind=Probabilities)

    def _on_scaled_dot_product_attention(
        self,
        query: fx.Node,
        key: fx.Node,
        value: fx.Node,
        attn_mask: fx.Node | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if is_causal or (enable_gqa and shape_of(query)[-3] != shape_of(key)[-3]):
            return None
        new, matmul = self._new, aten.matmul.default
        factor = shape_of(query)[-1] ** -0.5 if scale is None else scale
        queries = new.coded(grids.rescaled, self._operand(query), factor)
        keys = new.coded(aten.transpose.int, self._operand(key), -2, -1)
        scores = self._compute(matmul, queries, keys, kind=Scores)
        if attn_mask is not None:
            mask = self._operand(attn_mask)
            mask = mask if is_float(attn_mask) else new.coded(grids.score_mask, mask)
            scores = self._compute(aten.add.Tensor, scores, mask, kind=Scores)
        shares = self._compute(aten.softmax.int, scores, -1, kind=Probabilities)
        return self._compute(matmul, shares, self._operand(value))


def _fits_last_axis(constant: fx.Node, x: fx.Node) -> bool:
    ours, theirs = shape_of(constant), shape_of(x)
    is_row = len(ours) <= len(theirs) and ours.numel() == (1, *ours)[-1]
    return is_row and isinstance(theirs[-1], int) and ours.numel() in (1, theirs[-1])
