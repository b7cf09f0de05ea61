"""Builds the integer graph, with a grid after each operator.

Gains, offsets and linear layers are applied as late as they can be. So a DyT's weight and bias go
into the layers that read it, and a LayerScale into the layer before it, with no operator of their
own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from dyt.integer import grids
from dyt.integer.grids import Grid

aten = torch.ops.aten
# These leave the codes as they are.
MOVES = {
    *("chunk", "embedding", "expand", "flatten", "getitem", "permute", "reshape", "select"),
    *("slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze"),
}


@dataclass(eq=False)
class Late:
    """`f(x) + offset` along the last axis, where f is one of three.

    It is `x * gain`, or `x @ matrix.T`, or the rows `x` of `table`.
    """

    x: Any
    name: str  # for its grids
    shape: torch.Size
    gain: Any = None
    matrix: Any = None
    table: Any = None
    offset: Any = None
    result: Any = field(default=None, init=False)

    @property
    def is_layer(self) -> bool:
        return self.matrix is not None or self.table is not None

    def times(self, factor: Any) -> Late:
        scaled = replace(self, offset=None if self.offset is None else self.offset * factor)
        if self.matrix is not None:
            return replace(scaled, matrix=self.matrix * factor[:, None])
        if self.table is not None:
            return replace(scaled, table=self.table * factor)
        return replace(scaled, gain=factor if self.gain is None else self.gain * factor)

    def plus(self, offset: Any) -> Late:
        return replace(self, offset=added(self.offset, offset))


def added(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.root = nn.Module()

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a)
        setattr(self.root, name := f"tensor_{len(self.graph.nodes)}", a)
        return self.graph.get_attr(name)


class Builder:
    """Its values are proxies. What is known already is a tensor, and is worked out at once."""

    def __init__(self) -> None:
        self._tracer = _Tracer()
        self._names: dict[str, str] = {}  # of each grid in the tracer's root
        self._coded: dict[fx.Node, Any] = {}  # each node's value on its grid

    def finish(self, results: Any) -> tuple[fx.GraphModule, dict[str, Grid]]:
        """The graph, and its grids by their names."""
        self._tracer.graph.output(self._tracer.create_arg(results))
        built = fx.GraphModule(self._tracer.root, self._tracer.graph)
        built.graph.eliminate_dead_code()
        built.delete_all_unused_submodules()
        built.recompile()
        return built, {self._names[n]: m for n, m in built.named_children() if isinstance(m, Grid)}

    def input(self, name: str) -> Any:
        return self._tracer.create_proxy("placeholder", name, (), {})

    def variable(self, parameter: Tensor) -> Any:
        return self._tracer.proxy(self._tracer.create_arg(parameter))

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", target, args, kwargs)

    def constant(self, x: Any) -> Any:
        if isinstance(x, fx.Proxy):
            return self.coded(grids.rounded_constant, x)
        found = grids.range_of(x)
        return self.coded(grids.stored, found.round(x), *found)

    def coded(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls an operator whose result is on a grid already."""
        result = self.call(target, *args, **kwargs)
        self._coded[result.node] = result
        return result

    def is_coded(self, x: Any) -> bool:
        return isinstance(x, fx.Proxy) and self._coded.get(x.node) is x

    def on_grid(self, x: Any, name: str, kind: type[Grid] = Grid) -> Any:
        if x.node not in self._coded:
            while name in self._names.values():
                name += "'"
            self._names[target := f"grid_{len(self._names)}"] = name
            self._tracer.root.add_module(target, kind())
            rounded = self._tracer.create_proxy("call_module", target, (x,), {})
            self._coded[x.node] = self._coded[rounded.node] = rounded
        return self._coded[x.node]

    def applied(self, late: Any) -> Any:
        if not isinstance(late, Late):
            return late
        if late.result is None:
            late.result = self._product(late) if late.matrix is not None else self._affine(late)
        return late.result

    def _affine(self, late: Late) -> Any:
        if late.table is not None:
            table = self.constant(added(late.table, late.offset))
            return self.coded(aten.embedding.default, table, late.x)
        y = late.x
        for kind, constant in (("mul", late.gain), ("add", late.offset)):
            if constant is not None:
                y = self.call(getattr(aten, kind).Tensor, y, self.constant(constant))
                y = self.on_grid(y, f"{late.name}:{kind}")
        return y

    def _product(self, late: Late) -> Any:
        """On rows, since ONNX has a bias only in Gemm."""
        *leading, width = (
            self.call(aten.sym_size.int, late.x, axis) for axis in range(len(late.shape))
        )
        rows = self.coded(aten.reshape.default, late.x, [-1, width])
        matrix = self.call(grids.rounded_rows, late.matrix)
        y = self.on_grid(self.call(aten.linear.default, rows, matrix, late.offset), late.name)
        return self.coded(aten.reshape.default, y, [*leading, late.shape[-1]])
