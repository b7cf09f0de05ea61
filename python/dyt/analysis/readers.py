"""Finds every operator that reads a DyT's output in one forward pass.

graph.py leaves out scaling and axes, and a fold depends on both. So here each element of an output
is labelled with its channel, and any operator that is not known to be harmless counts as a reader.
"""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.findings import Findings, Product
from dyt.analysis.made_up_inputs import comes_from, is_library_model
from dyt.analysis.products import Operands, operands_of
from dyt.analysis.regions import ParameterMap, Region, is_ordinary
from dyt.common.modes import unfused
from dyt.common.tensors import storage_of, tensors_in
from dyt.common.torch_internals import (
    PARAMETERS,
    TorchDispatchMode,
    below_autograd,
    parameters_of,
    schema_of,
)
from dyt.layer import DyT

_DROPOUTS = ("dropout", "feature_dropout")
_CASTS = ("to", "_to_copy", "type_as")
_COPIES = ("clone", "contiguous", "flatten", "index", "index_select", "repeat", "reshape", "roll")


@dataclass
class _Labels:
    layer: DyT
    channels: Tensor  # of each element of the storage

    def of(self, tensor: Tensor) -> Tensor:
        return self.channels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def follow(model: nn.Module, run: Callable[[], object], findings: Findings) -> None:
    """Calls `run`, a forward pass, and adds the readers of each DyT's output to `findings`."""
    finder = _ReaderFinder(model, findings)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if not comes_from(module, "torch", "ScriptModule"):
                stack.enter_context(finder.watching(module))
        # Below autograd, a linear layer comes as one operator with its bias.
        with unfused(), below_autograd(), finder:
            output = run()
    finder.refuse(output, "the model returns its output")
    finder.refuse_survivors()


class _WatchedParameters(dict[str, Any]):
    """A module's `_parameters`, which reports each access to the weight or the bias.

    Even `layer.weight.dtype`, which is no operator, fails once the weight is folded away.
    """

    on_read: Callable[[], None]

    def __getitem__(self, name: str) -> Any:
        if name in ("weight", "bias") and self.get(name) is not None:
            self.on_read()
        return super().__getitem__(name)


class _ReaderFinder(TorchDispatchMode):
    def __init__(self, model: nn.Module, findings: Findings) -> None:
        super().__init__()
        self._findings = findings
        self._parameters = ParameterMap(model)
        self._names = {module: name or "the model" for name, module in model.named_modules()}
        self._running = [model]
        self._classifiers: list[object] = []  # timm hands out their input, and replaces them
        self._labels: weakref.WeakKeyDictionary[object, _Labels] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(module.register_forward_pre_hook(self._enter))
            stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            if isinstance(module, DyT):
                watched = _WatchedParameters(parameters_of(module))
                watched.on_read = lambda: self._note_attribute_read(module)
                stack.enter_context(_overriding(module, PARAMETERS, watched))
            elif is_library_model(module) and comes_from(module, "timm"):
                self._classifiers.append(getattr(module, "get_classifier", tuple)())
                features = self._as_output(module.forward_features)
                stack.enter_context(_overriding(module, "forward_features", features))
            yield

    def _as_output(self, method: Any) -> Callable[..., object]:
        def call(*args: Any, **kwargs: Any) -> object:
            features = method(*args, **kwargs)
            self.refuse(features, "forward_features returns its output")
            return features

        return call

    def _note_attribute_read(self, layer: DyT) -> None:
        if self._running[-1] is not layer:
            reason = f"{self._names[self._running[-1]]} reads its weight or bias"
            self._findings.obstacles.setdefault(layer, reason)

    def _enter(self, module: nn.Module, args: object) -> None:
        self._running.append(module)
        if module in self._classifiers:
            self.refuse(args, "forward_head returns its output as pre_logits")

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._running.pop()
        if isinstance(module, DyT) and output is not None:
            self._start(module, output)
        for labels in self._labels_in(output):
            self._findings.holders[labels.layer].add(self._running[-1])
        if is_library_model(module):  # A base model is called alone, and saved under other heads.
            self.refuse(output, f"{self._names[module]} returns its output")

    def _start(self, layer: DyT, output: object) -> None:
        self._findings.holders.setdefault(layer, set())
        if not (isinstance(output, Tensor) and is_ordinary(output)):
            self._findings.obstacles.setdefault(layer, "its output is not an ordinary tensor")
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

    def _labels_in(self, tree: object) -> list[_Labels]:
        return [found for t in tensors_in(tree) if (found := self._labels.get(storage_of(t)))]

    def refuse(self, tree: object, reason: str) -> None:
        """Marks as not foldable each DyT whose output is in `tree`."""
        for labels in self._labels_in(tree):
            self._findings.obstacles.setdefault(labels.layer, reason)

    def refuse_survivors(self) -> None:
        """Marks as not foldable each DyT whose output outlives the forward pass, as in a cache."""
        obstacles = self._findings.obstacles
        if any(labels.layer not in obstacles for labels in self._labels.values()):
            gc.collect()
        for labels in self._labels.values():
            obstacles.setdefault(labels.layer, "its output is kept after the forward pass")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.name().removeprefix("aten::").partition(".")[0]
        inputs = tensors_in((args, kwargs))
        self._findings.operands.update(id(t) for t in inputs if isinstance(t, nn.Parameter))
        if isinstance(result, Tensor) and is_ordinary(result):
            self._findings.epsilon = max(self._findings.epsilon, torch.finfo(result.dtype).eps)
        if name.rstrip("_") in _DROPOUTS and self._follow_dropout(name, args, result):
            return result
        if not schema_of(func).is_mutable:
            if _reads_no_values(name, args, result) or self._follow_copy(
                func, name, args, kwargs, result
            ):
                return result
            if (operands := operands_of(func, name, args, kwargs)) and self._record_product(
                operands
            ):
                return result
        inputs = inputs[:1] if name in _CASTS else inputs  # The second only gives a dtype.
        self.refuse(inputs, f"{self._names[self._running[-1]]} reads its output ({name})")
        for tensor in inputs:
            self._note_use(self._parameters.regions(tensor), None)
        return result

    def _follow_dropout(self, name: str, args: tuple[Any, ...], result: Tensor) -> bool:
        """Passes the channel labels through dropout, and returns whether its input had any.

        Dropout commutes with a DyT's weight, but in training it drops the bias too.
        """
        labels = self._labels.get(storage_of(args[0]))
        if labels is None:
            return False
        if args[1] and labels.layer in self._findings.cancellations:
            self.refuse(args[0], f"{self._names[self._running[-1]]} drops its bias ({name})")
        if storage_of(result) is not storage_of(args[0]):
            self._label(result, labels.layer, labels.of(args[0]))
        return True

    def _follow_copy(
        self, func: Any, name: str, args: tuple[Any, ...], kwargs: Any, result: Any
    ) -> bool:
        """Passes the channel labels through a cast or a copy, and returns whether it did."""
        labels = self._labels.get(storage_of(args[0])) if name in _CASTS + _COPIES else None
        if labels is None or not is_ordinary(result):
            return False
        channels = labels.of(args[0])
        if name in _COPIES:
            channels = func(channels, *args[1:], **kwargs)
        self._label(result, labels.layer, channels)
        return True

    def _record_product(self, operands: Operands) -> bool:
        """Records a linear layer that reads a DyT's output, and returns whether this one does."""
        x, weight, bias, axis = operands
        labels = self._labels.get(storage_of(x))
        if labels is None:
            return False
        caller = self._running[-1]
        count, channels = math.prod(labels.layer.normalized_shape), labels.of(x).movedim(axis, -1)
        if x.shape[axis] != count or (channels != torch.arange(count, device=x.device)).any():
            self.refuse(x, f"{self._names[caller]} does not take its channels whole and in order")
        self.refuse((weight, bias), f"{self._names[caller]} takes its output as a weight or bias")
        weights = tuple(self._parameters.regions(weight))
        biases = None if bias is None else tuple(self._parameters.regions(bias))
        product = Product(labels.layer, weights, biases, caller)
        self._findings.products.setdefault(labels.layer, {})[product] = None
        self._note_use([*weights, *(biases or ())], product)
        return True

    def _note_use(self, regions: list[Region], product: Product | None) -> None:
        for region in regions:
            self._findings.uses.setdefault(region.name, set()).add((region, product))
            self._findings.readers.setdefault(region.name, set()).add(self._running[-1])


def _reads_no_values(name: str, args: tuple[Any, ...], result: object) -> bool:
    """Whether the operator only makes a view, or a new tensor as `zeros_like` does."""
    if name.endswith("_like") or name.startswith("new_"):
        return True
    if not (args and isinstance(args[0], Tensor) and (outputs := tensors_in(result))):
        return False
    return all(storage_of(t) is storage_of(args[0]) and t.dtype == args[0].dtype for t in outputs)


@contextlib.contextmanager
def _overriding(module: nn.Module, name: str, value: object) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
