"""Settings that hold for one pass through a model, and are then put back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def keeping_modes(*models: nn.Module) -> Iterator[None]:
    """Afterwards each module is in training or eval mode, as it was."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Eval mode, with each module's own mode put back afterwards."""
    with keeping_modes(*models):
        for model in models:
            model.eval()
        yield


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients; afterwards the modes and the random state are as they were."""
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    with keeping_modes(model), torch.random.fork_rng(devices=gpus):
        for module in model.modules():
            module.training = False  # not eval(), which a module may override to change itself
        with torch.inference_mode(False), torch.no_grad():
            yield


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """The fused paths of torch.nn's attention and encoder would hide the layers inside."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
