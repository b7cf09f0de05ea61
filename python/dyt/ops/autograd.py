"""Gradients in eager mode.

The kernel has run by the time these functions are applied; they only tie its result into the
graph. The result travels in a tuple, so that autograd does not take it for an input.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from dyt._core.layer import backward as kernel_backward
from dyt.ops.formula import Form, formula


def _formula_gradients(dy: Tensor, saved: tuple[Any, ...], form: Form) -> tuple[Tensor | None, ...]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias for each, so that one tensor passed twice is not counted twice.
        inputs: list[Any] = [
            t if t is None else t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
            for t in saved
        ]
        y = formula(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], form)
    present = [t for t in inputs if t is not None]
    found = iter(torch.autograd.grad(y, present, dy, create_graph=differentiable))
    return tuple(None if t is None else next(found) for t in inputs)


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    # Grad mode is on here only for a double backward.
    if not (torch.is_grad_enabled() or _python_dispatch._is_in_torch_dispatch_mode or dy.is_neg()):
        x, alpha, weight, bias, shift = saved
        found = kernel_backward(dy, x, alpha, weight, bias, shift, ctx.form)
        if found is not None:
            return found
    return _formula_gradients(dy, saved, ctx.form)


class _Function(torch.autograd.Function):
    # Older torch wraps this in microseconds of Python for torch.func, which never gets here.
    apply = vars(torch._C._FunctionBase)["apply"]


class DyTFunction(_Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[Tensor, Form], *inputs: Tensor | None) -> Tensor:
        y, ctx.form = done
        ctx.save_for_backward(*inputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, dy)


class SumFunction(_Function):
    """x + residual, as the fused kernel computed it."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        return done[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, gradient, gradient
