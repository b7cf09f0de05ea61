"""Context managers that set eval mode and the like for a forward pass, and then restore it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_FACTORIES = {
    *(torch.tensor, torch.as_tensor, torch.empty, torch.zeros, torch.ones, torch.full, torch.eye),
    *(torch.arange, torch.linspace, torch.logspace),
    *(torch.rand, torch.randn, torch.randint, torch.randperm),
}


@contextlib.contextmanager
def overriding(name: str, values: Mapping[Any, object]) -> Iterator[None]:
    """Gives each object its value as the attribute `name`, and on exit what it had before."""
    before = {owner: vars(owner)[name] for owner in values if name in vars(owner)}
    try:
        for owner, value in values.items():
            vars(owner)[name] = value
        yield
    finally:
        for owner in values:
            vars(owner).pop(name, None)
        for owner, value in before.items():
            vars(owner)[name] = value


@contextlib.contextmanager
def keeping_modes(*models: nn.Module) -> Iterator[None]:
    """Restores each module's training or eval mode on exit."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Puts the models in eval mode, and restores each module's own mode on exit."""
    with keeping_modes(*models):
        for model in models:
            model.eval()
        yield


@contextlib.contextmanager
def isolated_eval(model: nn.Module) -> Iterator[None]:
    """Sets eval mode and `no_grad`, and restores the modes and the random state on exit."""
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    with keeping_modes(model), torch.random.fork_rng(devices=gpus):
        for module in model.modules():
            module.training = False  # not eval(), which a module may override to change itself
        with torch.inference_mode(False), torch.no_grad():
            yield


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Turns off the fast path of torch.nn's attention and encoder, which hides their layers."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextlib.contextmanager
def ignoring_default_device() -> Iterator[None]:
    """For public calls: a tensor that dyt makes without naming a device is on the CPU.

    The user's model, data loader and callbacks keep the default device, as they may rely on it.
    """
    is_cpu = torch.get_default_device().type == "cpu"
    with contextlib.nullcontext() if is_cpu else _OwnTensorsOnCpu():
        yield


class _OwnTensorsOnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and kwargs.get("device") is None:
            caller = sys._getframe(1)
            while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # other modes
                caller = caller.f_back
            if caller.f_globals.get("__name__", "").startswith("dyt."):
                kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)
