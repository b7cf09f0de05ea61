"""Context managers that set eval mode and the like for a forward pass, and then restore it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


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
def undisturbed(model: nn.Module) -> Iterator[None]:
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
