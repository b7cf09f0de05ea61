"""Tells which part of which parameter a tensor is a view of."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dyt.common.tensors import storage_of


@dataclass(frozen=True)
class Region:
    """A view of the parameter `name`. Its `start` counts elements from the parameter's first."""

    name: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, values: Tensor) -> Tensor:
        """Takes this view of `values`, which is the parameter or a copy with its strides."""
        return values.as_strided(self.shape, self.strides, values.storage_offset() + self.start)


def _extent(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether this is a plain, non-empty, dense tensor of floats of 16 bits or more."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.is_floating_point()
        and tensor.dtype.itemsize > 1
        and tensor.numel() > 0
    )


class ParameterMap:
    def __init__(self, model: nn.Module) -> None:
        self._by_storage: dict[object, list[tuple[str, Tensor]]] = {}
        for path, module in model.named_modules():
            for name, p in module.named_parameters(path, recurse=False, remove_duplicate=False):
                if is_ordinary(p):
                    self._by_storage.setdefault(storage_of(p), []).append((name, p))

    def regions(self, tensor: Tensor) -> list[Region]:
        """The part of each parameter that `tensor` views. A tied weight gives several."""
        regions = []
        for name, p in self._by_storage.get(storage_of(tensor), ()):
            start = int(tensor.storage_offset() - p.storage_offset())
            if -_extent(tensor) < start < _extent(p):
                regions.append(Region(name, start, tuple(tensor.shape), tensor.stride()))
        return regions
