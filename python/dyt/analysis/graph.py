"""Traces one forward pass into a small data-flow graph.

Casts, reshapes, dropout and arithmetic with constants make no node, so a residual connection is
an edge from the block's input straight to an addition. Values are tracked by storage, which makes
views and in-place writes come out right.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.dry_run import Executor
from dyt.analysis.norm_calls import Line, calling_line, running_modules
from dyt.analysis.snapshot import leaving_no_mark
from dyt.common.modes import undisturbed, unfused
from dyt.common.tensors import storage_of, tensors_in
from dyt.common.torch_internals import TorchDispatchMode

_OPERATIONS = {
    "linear": "addmm linear _grouped_mm grouped_mm_fallback _int_mm _scaled_mm addmv mv",
    "product": "mm bmm baddbmm matmul",
    "convolution": "convolution _convolution conv1d conv2d conv3d",
    "embedding": "embedding",
    "softmax": "_softmax _safe_softmax softmax",
    "activation": "gelu silu relu leaky_relu elu celu mish hardswish hardtanh tanh sigmoid glu "
    "softplus erf _prelu_kernel hardsigmoid",
    "mixing": "cumsum exp _fft_c2c _fft_r2c avg_pool2d",
    "routing": "topk",
    "norm": "native_layer_norm _fused_rms_norm native_group_norm",
    "add": "add",
    "constant": "zeros_like ones_like empty_like full_like rand_like randn_like new_zeros "
    "new_ones new_empty new_full new_empty_strided zero fill",
}
_KEEPING_VALUES = ("_to_copy", "clone", "index", "index_select", "repeat")
_KIND_OF = {name: kind for kind, names in _OPERATIONS.items() for name in names.split()}


@dataclass(eq=False)
class Node:
    """A graph node. Its kind is a key of `_OPERATIONS`, "input", "attention" or "merge"."""

    index: int
    kind: str
    inputs: list[Node]
    readers: list[Node] = field(default_factory=list)
    module: nn.Module | None = None  # the norm, or the owner of an embedding table
    rank: int = 0
    looks_up_tokens: bool = False  # an embedding of a sequence of indices that came from outside
    is_rescaled: bool = False  # an embedding that the model multiplies by a constant
    # Of an embedding: each parameter that is added to it, and the ids of the modules then running.
    positions: list[tuple[Tensor, set[int]]] = field(default_factory=list)
    is_sequence_filter: bool = False  # a depthwise convolution along one axis


@dataclass
class Call:
    """The input shape and the arguments of one call of a norm."""

    shape: tuple[int, ...]
    changes_dtype: bool
    keywords: tuple[str, ...]
    input_count: int


@dataclass
class Flow:
    """The graph of one forward pass, with each call of a watched module."""

    nodes: list[Node] = field(default_factory=list)
    calls: dict[nn.Module, list[Call]] = field(default_factory=dict)  # in order of first call
    read_from_outside: set[nn.Module] = field(default_factory=set)
    # Calls of F.layer_norm, rsqrt and the like, outside any watched module.
    inline_norms: list[Line] = field(default_factory=list)


def trace(
    model: nn.Module,
    inputs: Mapping[str, Any],
    watched: Collection[nn.Module],
    stand_in: Callable[..., object] | None = None,
) -> Flow:
    """Runs `model(**inputs)` in eval mode. Each call of a `watched` module is one "norm" node.

    With `stand_in` the inputs are made up: it is called in the model's place, and since no value
    matters then, large products are skipped.
    """
    recorder = _Recorder(model, inputs, watched, Executor(skips_products=stand_in is not None))
    with contextlib.ExitStack() as stack:
        for module in watched:
            enter = module.register_forward_pre_hook(recorder.enter, with_kwargs=True)
            leave = module.register_forward_hook(recorder.leave, with_kwargs=True, prepend=True)
            stack.callback(enter.remove)
            stack.callback(leave.remove)
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.callback(module.register_forward_hook(recorder.name_table).remove)
        with leaving_no_mark(model), unfused(), undisturbed(model), recorder:
            (model if stand_in is None else stand_in)(**inputs)
    return recorder.flow


def _float_tensors(tree: object) -> list[Tensor]:
    """The floating-point tensors, which alone get a graph node: masks and indices do not."""
    return [t for t in tensors_in(tree) if t.is_floating_point() or t.is_complex()]


def _indices(tree: object) -> list[Tensor]:
    return [t for t in tensors_in(tree) if t.dtype in (torch.int64, torch.int32, torch.uint8)]


class _Recorder(TorchDispatchMode):
    def __init__(
        self, model: nn.Module, inputs: object, watched: Collection[nn.Module], execute: Executor
    ) -> None:
        super().__init__()
        self._execute = execute
        self.flow = Flow()
        self._depth = 0  # of watched modules now running
        self._entered: Node | None = None
        # None marks a constant: a parameter, a buffer, or something made from them alone.
        self._nodes: weakref.WeakKeyDictionary[object, Node | None] = weakref.WeakKeyDictionary()
        for tensor in (*model.parameters(), *model.buffers()):
            self._nodes[storage_of(tensor)] = None
        # The parameter whose values a constant holds.
        self._sources: weakref.WeakKeyDictionary[object, Tensor | None]
        self._sources = weakref.WeakKeyDictionary({storage_of(p): p for p in model.parameters()})
        self._given_indices = weakref.WeakSet(map(storage_of, _indices(inputs)))
        self._norm_of = {id(p): module for module in watched for p in module.parameters()}

    def _add(self, kind: str, inputs: list[Node]) -> Node:
        node = Node(len(self.flow.nodes), kind, inputs)
        for source in inputs:
            source.readers.append(node)
        self.flow.nodes.append(node)
        return node

    def _node(self, tensor: Tensor, *, is_signal: bool = False) -> Node | None:
        """The graph node that made `tensor`, or None for a constant.

        `is_signal` turns a constant into an input: learned queries start a residual stream too.
        """
        key = storage_of(tensor)
        if key not in self._nodes or (is_signal and self._nodes[key] is None):
            self._nodes[key] = self._add("input", [])
        return self._nodes[key]

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._depth == 0:
            tensors = _float_tensors((args, kwargs))
            self._entered = self._node(tensors[0], is_signal=True) if tensors else None
        self._depth += 1

    def leave(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        self._depth -= 1
        inputs, outputs = _float_tensors((args, kwargs)), _float_tensors(output)
        if self._depth or self._entered is None or not outputs:
            return
        node = self._add("norm", [self._entered])
        node.module = module
        for tensor in outputs:
            self._nodes[storage_of(tensor)] = node
        x = inputs[0]
        changes_dtype = outputs[0].dtype.itemsize < x.dtype.itemsize
        call = Call(tuple(x.shape), changes_dtype, tuple(kwargs), len(args) + len(kwargs))
        self.flow.calls.setdefault(module, []).append(call)

    def name_table(self, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        node = self._nodes.get(storage_of(output)) if isinstance(output, Tensor) else None
        if node is not None and node.kind == "embedding":
            node.module = module

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.__name__.partition(".")[0].removesuffix("_")
        result = self._execute(func, name, args, kwargs or {})
        if self._depth == 0:
            if any(storage_of(t) in self._given_indices for t in _indices(args)):
                self._given_indices.update(map(storage_of, _indices(result)))
            self._record(name, args, _float_tensors((args, kwargs)), _float_tensors(result))
        return result

    def _record(
        self, name: str, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        kind = "attention" if "attention" in name else _KIND_OF.get(name, "merge")
        node = None
        if kind != "constant":
            owners = (self._norm_of[id(t)] for t in inputs if id(t) in self._norm_of)
            self.flow.read_from_outside.update(owners)
            node = self._step(kind, name, args, inputs) if outputs else None
            if node is None and len(inputs) == 1 and name in _KEEPING_VALUES:
                source = self._sources.get(storage_of(inputs[0]))
                self._sources.update({storage_of(t): source for t in outputs})
        for tensor in outputs:
            self._nodes[storage_of(tensor)] = node

    def _note_positions(self, total: Node, operands: list[Tensor]) -> None:
        """Notes a parameter that is added to embeddings, with a row for each position."""
        lookups = total.inputs if total.kind == "add" else [total]
        if all(node.kind == "embedding" for node in lookups):
            for operand in operands:
                parameter = self._sources.get(storage_of(operand))
                if parameter is not None and parameter.numel() > parameter.shape[-1]:
                    lookups[0].positions.append((parameter, running_modules()))

    def _step(
        self, kind: str, name: str, args: tuple[Any, ...], inputs: list[Tensor]
    ) -> Node | None:
        signals = [node for node in map(self._node, inputs) if node is not None]
        if kind == "embedding":
            node = self._add(kind, [])
            node.looks_up_tokens = args[1].ndim > 1 and storage_of(args[1]) in self._given_indices
            return node
        if not signals and name in ("addmm", "mm", "linear"):
            self._node(args[1 if name == "addmm" else 0], is_signal=True)
            return self._step(kind, name, args, inputs)
        if not signals:
            return None
        if kind == "norm" or name == "rsqrt":
            self.flow.inline_norms.append(calling_line())
        if kind == "add" and len(signals) == 1:
            self._note_positions(signals[0], inputs)
        if kind == "product" and len(signals) == 1:
            kind = "linear"
        signals = list(dict.fromkeys(signals))
        if kind in ("merge", "add") and len(signals) == 1:
            if name == "mul" and signals[0].kind == "embedding" and not signals[0].readers:
                signals[0].is_rescaled |= any(map(_is_gain, args))
            return signals[0]
        node = self._add(kind, signals)
        node.rank = inputs[0].ndim
        if kind == "convolution":
            weight = args[1]
            node.is_sequence_filter = weight.ndim == 3 and weight.shape[1] == 1 < weight.shape[2]
        return node


def _is_gain(factor: object) -> bool:
    if isinstance(factor, Tensor):
        return factor.numel() == 1 and (factor.is_meta or factor.item() > 1)
    return isinstance(factor, (int, float)) and factor > 1
