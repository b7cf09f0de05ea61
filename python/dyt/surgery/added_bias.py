"""The bias that folding gives to a linear layer that had none. A checkpoint must record it."""

from __future__ import annotations

from torch import nn

_MARK = "dyt_added_bias"
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def takes_bias(module: nn.Module) -> bool:
    """Whether its forward is one that is known to add `module.bias`."""
    return any(isinstance(module, c) and type(module).forward is c.forward for c in _LAYERS)


def has_added_bias(module: nn.Module) -> bool:
    return _MARK in vars(module)


def add_bias(module: nn.Module) -> None:
    """The bias starts at zero."""
    weight = module.get_parameter("weight")
    module.bias = nn.Parameter(weight.new_zeros(len(weight)), weight.requires_grad)
    vars(module)[_MARK] = True
