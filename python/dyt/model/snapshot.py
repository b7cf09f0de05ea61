"""Saves and restores a model's state, to undo a forward pass's side effects or a failed edit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.tensors import storage_of, tensors_in
from dyt.common.torch_internals import TorchDispatchMode, is_fsdp_managed, schema_of


class Snapshot:
    """The submodules, attributes, hooks, configs and tensors of a model.

    No tensor is copied until something writes to it, which only `watching_writes` can see. As a
    context manager, it restores the model on exit.
    """

    def __init__(self, model: nn.Module) -> None:
        self._contents: list[tuple[Any, Any]] = []
        self._classes: dict[nn.Module, type] = {}
        self._values: dict[Tensor, tuple[Tensor, bool]] = {}
        self._unwritten: dict[object, list[Tensor]] = {}
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        for module in model.modules():
            # FSDP swaps parameters by itself, and a lazy module cannot unmake its own.
            is_lazy = any(map(nn.parameter.is_lazy, _own_tensors(module)))
            if not (is_lazy or is_fsdp_managed(module)):
                self._add(module)

    def _add(self, module: nn.Module) -> None:
        own = vars(module)
        containers = [own, *(value for value in own.values() if _is_container(value))]
        if isinstance(settings := getattr(own.get("config"), "__dict__", None), dict):
            containers.append(settings)
        self._contents += [(container, container.copy()) for container in containers]
        self._classes[module] = type(module)
        for tensor in _own_tensors(module):
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if is_plain and not (tensor.is_meta or tensor.is_nested or tensor in self._values):
                self._values[tensor] = tensor.data, tensor.requires_grad
                self._unwritten.setdefault(storage_of(tensor), []).append(tensor.data)

    def __enter__(self) -> Snapshot:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def watching_writes(self) -> contextlib.AbstractContextManager[object]:
        """Copies a tensor before each in-place write on this thread, so that it can be restored."""
        return _CopyOnWrite(self)

    def before_write(self, target: Tensor) -> None:
        for values in self._unwritten.pop(storage_of(target), ()):
            self._overwritten.append((values, values.clone()))

    def restore(self) -> None:
        for module, original in self._classes.items():
            if type(module) is not original:  # as after a parametrisation
                module.__class__ = original
        for container, saved in self._contents:
            container.clear()  # in place, since a hook's handle holds the container
            (container.extend if isinstance(saved, list) else container.update)(saved)
        with torch.inference_mode():  # the one mode in which any tensor may be written to
            for values, saved in self._overwritten:
                values.copy_(saved)
        for tensor, (values, requires_grad) in self._values.items():
            if _place(tensor) != _place(values):
                tensor.data = values
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad = requires_grad


def _own_tensors(module: nn.Module) -> list[Tensor]:
    attributes = (value for value in vars(module).values() if isinstance(value, Tensor))
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]


def _place(tensor: Tensor) -> object:
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_container(value: object) -> bool:
    """Whether this is a standard dict, list or set. Other libraries' subclasses may be frozen."""
    is_standard = type(value).__module__ in ("builtins", "collections")
    return is_standard and isinstance(value, (dict, list, set))


class _CopyOnWrite(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(getattr(schema_of(func), "arguments", ())):
            # Batch norm's schema does not say that it updates its statistics.
            if argument.name.startswith("running_") or getattr(argument.alias_info, "is_write", 0):
                given = args[place] if place < len(args) else kwargs.get(argument.name)
                for target in tensors_in(given):
                    self._snapshot.before_write(target)
        return func(*args, **kwargs)


@contextlib.contextmanager
def restoring_state(model: nn.Module) -> Iterator[None]:
    """Restores the model on exit, since a forward pass may change it, as BigBird's does."""
    with Snapshot(model) as snapshot, snapshot.watching_writes():
        yield


@contextlib.contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """Restores the model if the `with` block raises."""
    snapshot = Snapshot(model)
    try:
        with snapshot.watching_writes():
            yield
    except BaseException:
        snapshot.restore()
        raise
