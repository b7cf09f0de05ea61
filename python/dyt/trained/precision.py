"""Runs a model in a narrower type for a while, to measure what that costs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dyt.model.batches import device_of
from dyt.trained.fast_products import fast_products

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_dtype(dtype: object) -> None:
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype must be None or one of {_DTYPES}, but is {dtype!r}")


def narrowest(model: nn.Module, dtype: torch.dtype | None) -> torch.dtype:
    """The least precise of `dtype`, the model's own types and autocast's."""
    device = device_of(model).type
    in_use = {dtype, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)}
    in_use |= {parameter.dtype for parameter in model.parameters()}
    return next((each for each in _DTYPES if each in in_use), torch.float32)


@contextlib.contextmanager
def running_in(
    model: nn.Module, dtype: torch.dtype | None, others: Iterable[nn.Module] = ()
) -> Iterator[None]:
    """Casts the inputs and all that the modules would save; then puts the same tensors back."""

    def cast_inputs(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        cast = functools.partial(_narrowed, dtype=dtype)
        return tuple(map(cast, args)), {name: cast(x) for name, x in kwargs.items()}

    states = (module.state_dict(keep_vars=True) for module in (model, *others))
    saved = {x: x.data for state in states for x in state.values() if isinstance(x, Tensor)}
    try:
        for tensor, values in saved.items():
            tensor.data = _narrowed(values, dtype)
        with model.register_forward_pre_hook(cast_inputs, with_kwargs=True), fast_products(model):
            yield
    finally:
        for tensor, values in saved.items():
            tensor.data = values


def _narrowed(x: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None or not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    return x.to(dtype) if x.dtype.itemsize > dtype.itemsize else x
