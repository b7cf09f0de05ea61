"""Fills the core's graph from one forward pass. Every query on that graph is the core's.

A dispatch mode sees each ATen operator, and adds a node for it. Module hooks record which module
was running, and make all the operators of a norm into one node. Values are tracked by their
storage, so a view makes no node, and a write in place replaces the node that its readers see.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dyt._core import graph as core
from dyt._core.graph import Edge, Element, Op
from dyt.common.modes import unfused
from dyt.common.tensors import storage_of, tensors_in
from dyt.common.torch_internals import TorchDispatchMode, below_autograd, schema_of
from dyt.model.batches import Batch, sent_to
from dyt.model.dummy_inputs import comes_from
from dyt.model.operators import (
    ARITHMETIC,
    CASTS,
    Operands,
    lacks_bias,
    op_of,
    operands_of,
    swaps_tokens,
    takes_bias,
)
from dyt.model.recognition import Recogniser
from dyt.model.regions import ParameterMap, is_ordinary
from dyt.model.runner import Runner, inspecting

_INDICES = (torch.int64, torch.int32, torch.uint8)


class Slot(NamedTuple):
    """The place of a parameter. A tied weight is in several."""

    module: nn.Module
    name: str

    @property
    def values(self) -> Tensor:
        return self.module.get_parameter(self.name)


class Recording(NamedTuple):
    """A graph, and what its ids of modules and of parameters stand for."""

    graph: core.Graph
    modules: list[nn.Module]
    parameters: list[Slot]


def record(model: nn.Module, batch: Batch, norms: Collection[nn.Module]) -> Recording:
    """Runs the batch in eval mode, and changes nothing. Each call of a norm is one node."""
    recognise = Recogniser()
    found = {norm: behaviour for norm in norms if (behaviour := recognise(norm))}
    other_axes = {norm for norm, b in found.items() if b.channels_first or len(b.shape) > 1}
    batch = sent_to(model, batch)
    recorder = _ForRefitting(model, norms, batch, other_axes)
    # Below autograd, a linear layer comes as one operator with its bias.
    with inspecting(model), below_autograd(), recorder.watching():
        output = Runner(model).run(batch)
    recorder.expose(output, "the model returns its output")
    return recorder.recording


class Operation(NamedTuple):
    """One call of an ATen operator. Its name is as `op_of` takes it."""

    func: Any
    name: str
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class _Contents:
    """Of one storage: the node that wrote it, and the views of it that have swapped two axes."""

    node: int
    swapped: set[object] = field(default_factory=set)


class _Call(NamedTuple):
    id: int
    module: nn.Module
    inputs: list[Edge]  # of a norm


class Recorder(TorchDispatchMode):
    """A subclass may extend the public methods, to see more than the graph holds."""

    refits = False  # A fold gives no bias to nn.MultiheadAttention, and the converter does.

    def __init__(
        self,
        model: nn.Module,
        norms: Collection[nn.Module],
        inputs: object = (),
        other_axes: Collection[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.recording = Recording(core.Graph(), [], [])
        self.graph = self.recording.graph
        self.norms = set(norms)
        self.open_norms = 0
        self._norm_name = ""  # Messages name a norm's node by its first arithmetic.
        self._module_ids: dict[nn.Module, int] = {}
        self._parameter_ids: dict[str, int] = {}
        for path, module in model.named_modules():
            self._declare(path, module, module in other_axes)
        self._parameters = ParameterMap(model)
        self._constants = weakref.WeakSet(map(storage_of, (*model.parameters(), *model.buffers())))
        self._given = weakref.WeakSet(map(storage_of, tensors_in(inputs)))
        self._contents: weakref.WeakKeyDictionary[object, _Contents] = weakref.WeakKeyDictionary()
        self._calls = [_Call(self.graph.add_call(0, None, None), model, [])]

    def _declare(self, path: str, module: nn.Module, has_other_axes: bool) -> None:
        gets_bias = lacks_bias(module) and (self.refits or takes_bias(module))
        is_conv1d = type(module).__name__ == "Conv1D" and comes_from(module, "transformers")
        widens, looks_up = is_conv1d or type(module) is nn.Linear, isinstance(module, nn.Embedding)
        owner = self.graph.add_module(
            core.Module(path, gets_bias, widens, looks_up, has_other_axes)
        )
        self._module_ids[module] = owner
        self.recording.modules.append(module)
        for name, p in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if is_ordinary(p):
                parameter = core.Parameter(name, owner, p.shape, p.stride())
                self._parameter_ids[name] = self.graph.add_parameter(parameter)
                self.recording.parameters.append(Slot(module, name.rpartition(".")[2]))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self.recording.modules:
                if not comes_from(module, "torch", "ScriptModule"):
                    before = module.register_forward_pre_hook(self.enter, with_kwargs=True)
                    after = module.register_forward_hook(  # Other hooks are no part of a norm.
                        self.leave, with_kwargs=True, always_call=True, prepend=module in self.norms
                    )
                    stack.callback(before.remove)
                    stack.callback(after.remove)
            with unfused(), self:
                yield

    @property
    def caller(self) -> nn.Module:
        """The innermost module that is running."""
        return self._calls[-1].module

    def expose(self, tree: object, how: str) -> None:
        """Notes that these tensors leave the model."""
        self._add_node(Op.OUTPUT, how, [self._edge(t) for t in tensors_in(tree)])

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in self._module_ids:  # A copy made during the pass has our hooks too.
            return
        first = next(iter((*args, *kwargs.values())), None)
        argument = self._contents_of(first).node if isinstance(first, Tensor) else None
        call = self.graph.add_call(self._module_ids[module], self._calls[-1].id, argument)
        given = reals_in((args, kwargs)) if module in self.norms else []
        self._calls.append(_Call(call, module, [self._edge(t) for t in given]))
        self.open_norms += module in self.norms

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.caller is not module or len(self._calls) == 1:  # An earlier hook has raised.
            return
        call, results = self._calls[-1], reals_in(output)
        self.open_norms -= module in self.norms
        if call.inputs and results and not self.open_norms:
            self._assign(results, self._add_node(Op.NORM, self._norm_name or "norm", call.inputs))
            self._norm_name = ""
        nodes = [self._contents_of(t).node for t in results]
        self.graph.end_call(call.id, nodes, isinstance(output, Tensor))
        self._calls.pop()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.partition(".")[0].removesuffix("_"), kwargs or {}
        operation = Operation(func, name, op_of(name, args, kwargs), args, kwargs)
        result = self.execute(operation)
        if self.open_norms:
            self._norm_name = self._norm_name or (name if operation.op in ARITHMETIC else "")
            return result
        if operation.op in (Op.COPY, Op.OTHER) and _only_views(func, args, result):
            if self._is_swapped(args[0]) != swaps_tokens(name, args):
                self._contents_of(args[0]).swapped.update(map(_layout, tensors_in(result)))
            return result
        if operation.op in (Op.COPY, Op.GATHER) and not (is_real(args[0]) and is_ordinary(result)):
            operation = operation._replace(op=Op.OTHER)
        operands = None if schema_of(func).is_mutable else operands_of(func, name, args, kwargs)
        self.add(operation, operands, result)
        return result

    def execute(self, operation: Operation) -> Any:
        return operation.func(*operation.args, **operation.kwargs)

    def add(self, operation: Operation, operands: Operands | None, result: Any) -> int:
        """Makes the node of an operator that is more than a view."""
        func, name, op, args, kwargs = operation
        if operands:
            inputs = [self._edge(t) for t in tensors_in(operands)]
            inputs[0].is_rearranged = self.is_rearranged(operands)
        elif op in ARITHMETIC or op is Op.DROPOUT:
            inputs = [self._operand(x) for x in args[:2]]
        else:  # The second tensor of a cast only gives a dtype.
            inputs = [
                self._edge(t) for t in tensors_in(args[0] if name in CASTS else (args, kwargs))
            ]
        name = func.name().removeprefix("aten::").partition(".")[0]
        node = self._add_node(op, name, inputs, bool(reals_in(result)), operands is not None)
        self._assign(tensors_in(result), node)
        return node

    def is_rearranged(self, operands: Operands) -> bool:
        """Whether a product is known not to sum over a norm's channels, whole and in order."""
        return False

    def _operand(self, x: Any) -> Edge:
        if not isinstance(x, Tensor):
            edge = Edge(self._add_node(Op.CONSTANT, "constant", []), (), Element.REAL, ())
            edge.value = float(x) if isinstance(x, (int, float)) else math.nan
            return edge
        edge = self._edge(x)
        if x.numel() == 1:
            is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
            is_known = is_plain and not (x.is_meta or x.is_complex())
            edge.value = float(x.detach()) if is_known else math.nan
        return edge

    def _edge(self, tensor: Tensor) -> Edge:
        regions = [
            core.Region(self._parameter_ids[r.name], r.start, r.shape, r.strides)
            for r in self._parameters.regions(tensor)
        ]
        element = Element.INDEX if tensor.dtype in _INDICES else Element.OTHER
        shape = () if tensor.is_nested else tensor.shape
        source = self._contents_of(tensor).node
        edge = Edge(source, shape, Element.REAL if is_real(tensor) else element, regions)
        edge.is_swapped = self._is_swapped(tensor)
        return edge

    def _is_swapped(self, tensor: Tensor) -> bool:
        swapped = self._contents_of(tensor).swapped
        return bool(swapped) and _layout(tensor) in swapped

    def _contents_of(self, tensor: Tensor) -> _Contents:
        key = storage_of(tensor)
        if key not in self._contents:
            # Activations may also come from outside PyTorch, or from an earlier pass.
            is_input = key not in self._constants and (is_real(tensor) or key in self._given)
            op, name = (Op.INPUT, "input") if is_input else (Op.CONSTANT, "constant")
            self._assign([tensor], self._add_node(op, name, [], is_real(tensor)))
        return self._contents[key]

    def _assign(self, tensors: list[Tensor], node: int) -> None:
        self._contents.update((storage_of(tensor), _Contents(node)) for tensor in tensors)

    def _add_node(
        self, op: Op, name: str, inputs: list[Edge], is_real: bool = True, is_affine: bool = False
    ) -> int:
        call = self._calls[-1].id
        return self.graph.add_node(core.Node(op, name, call, inputs, is_real, is_affine))


def is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def reals_in(tree: object) -> list[Tensor]:
    return list(filter(is_real, tensors_in(tree)))


def _layout(tensor: Tensor) -> object:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.shape, tensor.stride()) if is_strided else None


def _only_views(func: Any, args: tuple[Any, ...], result: object) -> bool:
    if schema_of(func).is_mutable or not (args and isinstance(args[0], Tensor)):
        return False
    outputs, x = tensors_in(result), args[0]
    is_view = (storage_of(t) is storage_of(x) and t.dtype == x.dtype for t in outputs)
    return bool(outputs) and all(is_view)


class _ForRefitting(Recorder):
    refits = True
