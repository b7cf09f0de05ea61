"""The ways to prepare a model that a study compares. Each changes the model in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import dyt

Arm = Callable[[nn.Module, dict[str, Any]], object]


def _norm(model: nn.Module, example: dict[str, Any]) -> None:
    """The model as its library made it."""


def _converted(**options: Any) -> Arm:
    # The ResNet's study is of what happens to BatchNorm. No other model here has one.
    return lambda model, example: dyt.convert(model, example, include="batchnorm", **options)


def _no_example(model: nn.Module, example: dict[str, Any]) -> None:
    dyt.convert(model)


def _layers(model: nn.Module, example: dict[str, Any]) -> list[dyt.DyT]:
    return [m for m in dyt.convert(model, example).modules() if isinstance(m, dyt.DyT)]


def _fixed_alpha(model: nn.Module, example: dict[str, Any]) -> None:
    for layer in _layers(model, example):
        layer.alpha.requires_grad_(False)


def _fixed_scalars(model: nn.Module, example: dict[str, Any]) -> None:
    """As in bfloat16, where a small rate moves neither alpha nor the embedding scale."""
    for parameter in dyt.convert(model, example).parameters():
        parameter.requires_grad_(parameter.numel() > 1)


class _Unbounded(dyt.DyT):
    def forward(self, x: Tensor) -> Tensor:
        assert self.weight is not None
        y = self.alpha * self.weight * x
        return y if self.bias is None else y + self.bias


def _identity(model: nn.Module, example: dict[str, Any]) -> None:
    for layer in _layers(model, example):
        layer.__class__ = _Unbounded


ARMS: dict[str, Arm] = {
    "norm": _norm,
    "control": dyt.control,
    **{name: _converted(recipe=name) for name in ("auto", "vision", "llm")},
    "auto, no example": _no_example,
    "alpha fixed": _fixed_alpha,
    "scalars fixed": _fixed_scalars,
    **{name: _converted(squash=name) for name in ("erf", "hardtanh", "sigmoid", "isru")},
    "identity": _identity,
}
