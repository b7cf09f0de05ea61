"""Finds the tensors in nested containers, and the memory that a tensor views."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def tensors_in(tree: object) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    return [t for item in tree for t in tensors_in(item)] if isinstance(tree, (tuple, list)) else []


def local_shard(tensor: Tensor) -> Tensor:
    """A view of the values that this rank holds, outside the graph."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def storage_of(tensor: Tensor) -> object:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse tensors and some subclasses have none
        return _NO_STORAGE


class _NoStorage:
    pass


_NO_STORAGE = _NoStorage()
