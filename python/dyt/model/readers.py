"""Records a forward pass for the core's search for the readers of each DyT's output.

A fold depends on the axes, which the graph does not follow through views. So here each element of
an output is labelled with its channel. What only Python can see is noted too: a read of an
attribute, and an output that a library hands out or that outlives the pass.
"""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import graph as core
from dyt._core.graph import Op
from dyt.common.modes import overriding
from dyt.common.tensors import storage_of, tensors_in
from dyt.common.torch_internals import PARAMETERS, below_autograd, parameters_of
from dyt.layer import DyT
from dyt.model.dummy_inputs import comes_from, is_library_model
from dyt.model.operators import CASTS, Operands
from dyt.model.recorder import Operation, Recorder
from dyt.model.regions import Region, is_ordinary


class Findings:
    """The core's findings over one or more forward passes, with what only Python can see."""

    def __init__(self, model: nn.Module, epsilon: float) -> None:
        self.epsilon = epsilon  # of the narrowest dtype that was computed in
        self.modules = list(model.modules())
        self.parameters: list[str] = []  # their names, by id
        self._ids = {module: place for place, module in enumerate(self.modules)}
        layers = (module for module in self.modules if isinstance(module, DyT))
        biased = {self._ids[x] for x in layers if parameters_of(x).get("bias") is not None}
        self.readers = core.Readers(biased)
        # For each call of a layer with a bias: its output's size before that is added, over after.
        self.cancellations: dict[DyT, list[float]] = {}
        self.operands: set[int] = set()  # the Python ids of parameters that took any part

    @property
    def tolerance(self) -> float:
        """The relative change in an output that rounding may cause: half the dtype's digits."""
        return math.sqrt(self.epsilon)

    def add(self, graph: core.Graph) -> None:
        self.readers.add(graph)
        self.parameters = [parameter.name for parameter in graph.parameters]

    def refuse(self, layer: DyT, reason: str) -> None:
        self.readers.refuse(self._ids[layer], reason)

    def of(self, layer: DyT) -> core.NormReaders:
        return self.readers.of(self._ids[layer])

    def callers_reading(self, name: str) -> set[nn.Module]:
        """The modules whose own code read the named parameter."""
        return {self.modules[m] for m in self.readers.callers_reading(self.parameters.index(name))}

    def regions(self, layer: DyT) -> list[tuple[Region, Region | None]]:
        """The weight and the bias of each product that reads a layer which can be folded."""
        return [
            (self._named(p.weights[0]), self._named(p.biases[0]) if p.biases else None)
            for p in self.of(layer).products
        ]

    def _named(self, region: core.Region) -> Region:
        name = self.parameters[region.parameter]
        return Region(name, region.start, tuple(region.shape), tuple(region.strides))


@dataclass
class _Labels:
    layer: DyT
    channels: Tensor  # of each element of the storage

    def of(self, tensor: Tensor) -> Tensor:
        return self.channels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def follow(model: nn.Module, run: Callable[[], object], findings: Findings) -> None:
    """Calls `run`, a forward pass, and adds the readers of each DyT's output to `findings`."""
    recorder = _ChannelRecorder(model, findings)
    try:
        with contextlib.ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(recorder.watching_attributes(module))
            # Below autograd, a linear layer comes as one operator with its bias.
            with below_autograd(), recorder.watching():
                output = run()
        recorder.expose(output, "the model returns its output")
    finally:  # A pass that fails half way has still shown some readers.
        findings.add(recorder.graph)
    recorder.refuse_survivors()


class _WatchedParameters(dict[str, Any]):
    """A module's `_parameters`, which reports each access to the weight or the bias.

    Even `layer.weight.dtype`, which is no operator, fails once the weight is folded away.
    """

    on_read: Callable[[], None]

    def __getitem__(self, name: str) -> Any:
        if name in ("weight", "bias") and self.get(name) is not None:
            self.on_read()
        return super().__getitem__(name)


class _ChannelRecorder(Recorder):
    def __init__(self, model: nn.Module, findings: Findings) -> None:
        super().__init__(model, [module for module in model.modules() if isinstance(module, DyT)])
        self._findings = findings
        self._names = {module: name or "the model" for name, module in model.named_modules()}
        self._classifiers: list[object] = []  # timm hands out their input, and replaces them
        self._labels: weakref.WeakKeyDictionary[object, _Labels] = weakref.WeakKeyDictionary()

    def watching_attributes(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        if isinstance(module, DyT):
            watched = _WatchedParameters(parameters_of(module))
            watched.on_read = lambda: self._note_attribute_read(module)
            return overriding(PARAMETERS, {module: watched})
        if is_library_model(module) and comes_from(module, "timm"):
            self._classifiers.append(getattr(module, "get_classifier", tuple)())
            return overriding(
                "forward_features", {module: self._as_output(module.forward_features)}
            )
        return contextlib.nullcontext()

    def _as_output(self, method: Any) -> Callable[..., object]:
        def call(*args: Any, **kwargs: Any) -> object:
            features = method(*args, **kwargs)
            self.expose(features, "forward_features returns its output")
            return features

        return call

    def _note_attribute_read(self, layer: DyT) -> None:
        if self.caller is not layer:
            self._findings.refuse(layer, f"{self._names[self.caller]} reads its weight or bias")

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        super().enter(module, args, kwargs)
        if module in self._classifiers:
            self.expose(args, "forward_head returns its output as pre_logits")

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if isinstance(module, DyT) and output is not None:
            self._start(module, output)  # while the layer is open, so that this makes no nodes
        super().leave(module, args, kwargs, output)
        if is_library_model(module):  # A base model is called alone, and saved under other heads.
            self.expose(output, f"{self._names[module]} returns its output")

    def _start(self, layer: DyT, output: object) -> None:
        if not (isinstance(output, Tensor) and is_ordinary(output)):
            self._findings.refuse(layer, "its output is not an ordinary tensor")
            return
        shape = layer.normalized_shape
        shape += (1,) * (output.dim() - 1 - len(shape) if layer.channels_first else 0)
        if (bias := parameters_of(layer).get("bias")) is not None:
            ratio = (output.float() - bias.reshape(shape)).norm() / output.float().norm()
            self._findings.cancellations.setdefault(layer, []).append(float(ratio))
        self._label(output, layer, torch.arange(math.prod(shape), device=output.device).view(shape))

    def _label(self, tensor: Tensor, layer: DyT, channels: Tensor) -> None:
        size = tensor.untyped_storage().nbytes() // tensor.dtype.itemsize
        labels = _Labels(layer, torch.full((size,), -1, dtype=torch.int32, device=tensor.device))
        labels.of(tensor).copy_(channels)
        self._labels[storage_of(tensor)] = labels

    def refuse_survivors(self) -> None:
        """Marks as not foldable each DyT whose output outlives the forward pass, as in a cache."""
        if any(not self._findings.of(labels.layer).obstacle for labels in self._labels.values()):
            gc.collect()
        for labels in self._labels.values():
            self._findings.refuse(labels.layer, "its output is kept after the forward pass")

    def execute(self, operation: Operation) -> Any:
        result, inputs = super().execute(operation), tensors_in((operation.args, operation.kwargs))
        self._findings.operands.update(id(t) for t in inputs if isinstance(t, nn.Parameter))
        if isinstance(result, Tensor) and is_ordinary(result):
            self._findings.epsilon = max(self._findings.epsilon, torch.finfo(result.dtype).eps)
        return result

    def add(self, operation: Operation, operands: Operands | None, result: Any) -> int:
        """Passes the labels through dropout, a cast or a copy."""
        func, name, op, args, kwargs = operation
        hands_on = op in (Op.COPY, Op.GATHER, Op.DROPOUT)
        labels = self._labels.get(storage_of(args[0])) if hands_on else None
        if labels and storage_of(result) is not storage_of(args[0]):
            channels = labels.of(args[0])
            if op is not Op.DROPOUT and name not in CASTS:
                channels = func(channels, *args[1:], **kwargs)
            self._label(result, labels.layer, channels)
        return super().add(operation, operands, result)

    def is_rearranged(self, operands: Operands) -> bool:
        x, axis = operands.x, operands.axis
        if (labels := self._labels.get(storage_of(x))) is None:
            return False
        in_order = torch.arange(math.prod(labels.layer.normalized_shape), device=x.device)
        channels = labels.of(x).movedim(axis, -1)
        return x.shape[axis] != len(in_order) or bool((channels != in_order).any())
