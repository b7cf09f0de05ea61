"""Turns `example_inputs`, in any of its forms, into keyword arguments."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dyt.common.torch_internals import uncompiled

Example = Mapping[str, Any] | tuple[Any, ...] | Tensor


def keyword_inputs(model: object, example: Example | None) -> Mapping[str, Any] | None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if example is None or isinstance(example, Mapping):
        return example
    if not isinstance(example, (Tensor, tuple)):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword arguments "
            f"for the model, got {type(example).__name__}"
        )
    values = (example,) if isinstance(example, Tensor) else example
    parameters = inspect.signature(_unwrapped(model).forward).parameters.values()
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(values) > len(names):
        raise TypeError(
            f"example_inputs has {len(values)} arguments, but the model's forward names only "
            f"{names}; pass a dict of keyword arguments"
        )
    return dict(zip(names, values, strict=False))


def required_inputs(model: object, example: Example) -> Mapping[str, Any]:
    if (inputs := keyword_inputs(model, example)) is None:
        raise TypeError("example_inputs must be a tensor, a tuple or a dict, but is None")
    return inputs


def _unwrapped(model: nn.Module) -> nn.Module:
    """These wrappers pass on whatever they are given."""
    is_parallel = isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    inner = model.get_submodule("module") if is_parallel else uncompiled(model)
    return model if inner is model else _unwrapped(inner)
