"""Runs ATen operators cheaply during a trace, which needs their shapes and not their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dyt.common.tensors import tensors_in
from dyt.common.torch_internals import schema_of

_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
_LARGE = 1 << 18  # elements of an operand


def _map(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(tree, (tuple, list)):
        return tuple(_map(item, function) for item in tree)
    return function(tree) if isinstance(tree, Tensor) else tree


def _layout(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype


def _like(tensor: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


class Executor:
    """Runs an operator, with a dummy result where a meta tensor is asked for its values."""

    def __init__(self, *, skips_products: bool) -> None:
        self._skips_products = skips_products
        self._results: dict[object, Any] = {}

    def __call__(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(args)
        if any(type(t) not in (Tensor, torch.nn.Parameter) or t.is_sparse for t in tensors):
            return op(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors):
            answer = _dummy_result(name, args, kwargs)
            return self._on_meta(op, args, kwargs) if answer is None else answer
        if self._skips_products and name in _PRODUCTS and max(map(Tensor.numel, tensors)) > _LARGE:
            shapes = self._on_meta(op, args, kwargs)
            return _map(shapes, lambda shape: _like(shape, tensors[0].device).zero_())
        return op(*args, **kwargs)

    def _on_meta(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operator on the meta device, with a cache, since meta kernels are slow Python."""
        is_pure = not schema_of(op).is_mutable and not op.is_view and not tensors_in(kwargs)
        key = (op, repr(_map(args, _layout)), repr(kwargs)) if is_pure else None
        if key in self._results:
            return _map(self._results[key], lambda tensor: _like(tensor, "meta"))
        if schema_of(op).is_mutable and not tensors_in(args)[0].is_meta:
            return args[0]  # There is nothing to write into a real tensor.
        result = op(*_map(args, lambda t: t if t.is_meta else _like(t, "meta")), **kwargs)
        if is_pure and op is not torch.ops.aten._unsafe_view.default:
            self._results[key] = result
        return result


def _dummy_result(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """A dummy result for an operator that needs values, such as `item`; None for any other."""
    if name == "_local_scalar_dense":
        return False if args[0].dtype == torch.bool else 0
    if name == "equal":
        return False
    if name == "nonzero":
        return torch.empty(1, args[0].ndim, dtype=torch.long, device="meta")
    if name == "_to_copy" and (device := kwargs.get("device")) and device.type != "meta":
        return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device=device)
    return None
