"""Records one forward pass as a graph that keeps each linear layer's parameters and each factor.

The graph that finds a norm's role leaves both out, and a change of basis depends on them. Views
and casts make no node here, whatever they do to the axes: the numerical check finds the rare model
that moves channels about.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dyt.analysis.batches import Batch, run
from dyt.analysis.products import operands_of
from dyt.analysis.regions import ParameterMap
from dyt.analysis.snapshot import leaving_no_mark
from dyt.common.modes import unfused
from dyt.common.tensors import tensors_in
from dyt.common.torch_internals import TorchDispatchMode, name_of

_PASSING = {
    *("alias", "clone", "contiguous", "detach", "dropout", "expand", "flatten", "index"),
    *("index_select", "narrow", "permute", "reshape", "select", "slice", "squeeze", "to"),
    *("_to_copy", "transpose", "type_as", "unflatten", "unsqueeze", "view", "view_as"),
    "_unsafe_view",
}


class Slot(NamedTuple):
    """The place of a parameter. A tied weight is in several."""

    module: nn.Module
    name: str

    @property
    def values(self) -> Tensor:
        return self.module.get_parameter(self.name)


@dataclass(frozen=True)
class Linear:
    """A linear layer, or a lookup table, which is one for one-hot inputs."""

    weight: Slot
    is_transposed: bool  # stored as inputs x outputs
    bias: Slot | None

    @property
    def matrix(self) -> Tensor:
        """Outputs x inputs: a view of the weight."""
        return self.weight.values.T if self.is_transposed else self.weight.values

    @property
    def offsets(self) -> Tensor:
        """The bias, which may have been added since the trace."""
        return (self.bias or Slot(self.weight.module, "bias")).values


@dataclass(eq=False)
class Node:
    operation: str  # PyTorch's name for it, or "norm", "linear", "scale" or "input"
    caller: nn.Module  # the innermost module that was running, or the norm itself
    inputs: list[Value] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    linear: Linear | None = None  # of "linear" and "embedding"
    factor: float | Slot = 1.0  # of "scale": a number, or a parameter with one for each channel


class Value(NamedTuple):
    node: Node
    is_swapped: bool = False  # whether the batch and sequence axes have changed places since


@dataclass
class Graph:
    norms: list[Node] = field(default_factory=list)  # in order of execution
    returned: set[Node] = field(default_factory=set)
    uses: Counter[Slot] = field(default_factory=Counter)
    # For each norm, the modules that were running, outermost first, and each one's first input.
    callers: dict[nn.Module, list[tuple[nn.Module, Node | None]]] = field(default_factory=dict)


def lookup_in(name: str, args: tuple[Any, ...]) -> tuple[Tensor, Tensor] | None:
    """The indices and the table, of an embedding or of `table[indices]`."""
    if name == "index" and args[0].dim() == 2 and len(args[1]) == 1:
        return None if args[1][0].dtype == torch.bool else (args[1][0], args[0])
    return (args[1], args[0]) if name == "embedding" else None


def trace(model: nn.Module, batch: Batch, norms: Collection[nn.Module]) -> Graph:
    recorder = _Recorder(model, norms)
    with leaving_no_mark(model), contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(recorder.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(recorder.leave))
        # In inference mode a linear layer comes as one operator with its bias.
        with unfused(), torch.inference_mode(), recorder:
            output = run(model, batch)
    recorder.graph.returned = {value.node for value in recorder.values_in(output)}
    return recorder.graph


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, norms: Collection[nn.Module]) -> None:
        super().__init__()
        self.graph = Graph()
        self._model, self._norms = model, set(norms)
        self._parameters = ParameterMap(model)
        self._values = WeakIdKeyDictionary()
        self._running: list[tuple[nn.Module, Node | None]] = [(model, None)]

    def values_in(self, tree: object) -> list[Value]:
        return [self._value(t) for t in tensors_in(tree) if t.is_floating_point()]

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = Value(Node("input", self._running[-1][0]))
        value: Value = self._values[tensor]
        return value

    def _add(self, operation: str, inputs: object, **details: Any) -> Value:
        node = Node(operation, self._running[-1][0], self.values_in(inputs), **details)
        for source in node.inputs:
            source.node.readers.append(node)
        return Value(node)

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(iter((*args, *kwargs.values())), None)
        given = self.values_in(first) if isinstance(first, Tensor) else []
        self._running.append((module, given[0].node if given else None))
        if module in self._norms:
            self.graph.callers[module] = self._running[:-1]
            self.graph.norms.append(self._add("norm", first).node)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if module in self._norms:
            self._values[output] = Value(self.graph.norms[-1])
        self._running.pop()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), name_of(func)
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        if reads_values and not any(module in self._norms for module, _ in self._running):
            value = self._step(func, name, args, kwargs)
            for tensor in tensors_in(result):
                self._values[tensor] = value
        return result

    def _step(self, func: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Value:
        if (lookup := lookup_in(name, args)) and self._whole(lookup[1]):
            name = "embedding"
        if name in _PASSING and args[0].is_floating_point():
            node, is_swapped = self._value(args[0])
            return Value(node, is_swapped != _swaps_tokens(name, args))
        self.graph.uses.update(filter(None, map(self._slot, tensors_in((args, kwargs)))))
        if name == "embedding" and (table := self._linear(args[0].T, None)):
            return self._add(name, (), linear=table)
        operands = operands_of(func, name, args, kwargs)
        if operands and (linear := self._linear(operands.weight, operands.bias)):
            return self._add("linear", operands.x, linear=linear)
        if name in ("mul", "div"):
            for signal, other in (args, args[::-1]) if name == "mul" else (args[:2],):
                if (factor := self._factor(other, name == "div")) is not None:
                    return self._add("scale", signal, factor=factor)
        is_weighted = name == "add" and kwargs.get("alpha", 1) != 1
        return self._add("weighted add" if is_weighted else name, (args, kwargs))

    def _slot(self, tensor: Tensor) -> Slot | None:
        """Of several places that share the parameter, one inside the module that is running."""
        paths = (region.name.rpartition(".") for region in self._parameters.regions(tensor))
        slots = [Slot(self._model.get_submodule(path), name) for path, _, name in paths]
        inside = set(self._running[-1][0].modules()) if len(slots) > 1 else ()
        return min(slots, key=lambda slot: slot.module not in inside, default=None)

    def _whole(self, tensor: Tensor) -> Slot | None:
        slot = self._slot(tensor)
        return slot if slot and slot.values.numel() == tensor.numel() else None

    def _linear(self, matrix: Tensor, bias: Tensor | None) -> Linear | None:
        weight, offset = self._whole(matrix), None if bias is None else self._whole(bias)
        if weight is None or weight.values.dim() != 2 or (bias is not None and offset is None):
            return None
        return Linear(weight, matrix.stride() != weight.values.stride(), offset)

    def _factor(self, operand: object, divides: bool) -> float | Slot | None:
        if isinstance(operand, Tensor):
            if operand.dim() == 1 and not divides and (slot := self._whole(operand)):
                return slot if len(operand) > 1 else float(operand)
            source = self._values.get(operand)
            is_constant = source is None or not source.node.inputs
            operand = float(operand) if operand.numel() == 1 and is_constant else None
        if not isinstance(operand, (int, float)) or operand == 0:
            return None
        return 1 / operand if divides else float(operand)


def _swaps_tokens(name: str, args: tuple[Any, ...]) -> bool:
    if args[0].dim() != 3:
        return False
    if name == "transpose":
        return {axis % 3 for axis in args[1:]} == {0, 1}
    return name == "permute" and [axis % 3 for axis in args[1]] == [1, 0, 2]
