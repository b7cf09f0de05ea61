"""Gradients in eager mode.

The kernel has run by the time its functions are applied; they only tie its result into the graph.
The result travels in a tuple, so that autograd does not take it for an input.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dyt._core.layer import backward as kernel_backward
from dyt.common.torch_internals import is_tracing, is_transformed, is_watched, raw_apply
from dyt.ops.checks import check_storage
from dyt.ops.formula import Form, formula

_NAMES = ("the incoming gradient", "x", "alpha", "weight", "bias", "shift")


def suits_a_function(*inputs: Tensor | None) -> bool:
    """Whether the functions below may take these: they have no rule for transforms or tangents."""
    return not (
        is_transformed()
        or is_tracing()
        or any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in inputs)
    )


def _formula_gradients(dy: Tensor, saved: tuple[Any, ...], form: Form) -> tuple[Tensor | None, ...]:
    for name, tensor in zip(_NAMES, (dy, *saved), strict=True):
        check_storage(name, tensor)
    differentiable = torch.is_grad_enabled()
    wanted = [i for i, t in enumerate(saved) if t is not None and t.requires_grad]
    with torch.enable_grad():
        # An alias for each, so that one tensor passed twice is not counted twice.
        inputs = [t.view_as(t) if i in wanted else t for i, t in enumerate(saved)]
        y = formula(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], form)
    sources = [inputs[i] for i in wanted]
    found = iter(torch.autograd.grad(y, sources, dy, create_graph=differentiable) if wanted else ())
    return tuple(next(found) if i in wanted else None for i in range(len(saved)))


class _Function(torch.autograd.Function):
    apply = raw_apply  # torch.func never gets here


class DyTFunction(_Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[Tensor, Form], *inputs: Tensor | None) -> Tensor:
        y, ctx.form = done
        ctx.save_for_backward(*inputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        # Grad mode is on here only for a double backward.
        if not (torch.is_grad_enabled() or is_watched()):
            x, alpha, weight, bias, shift = saved
            found = kernel_backward(dy, x, alpha, weight, bias, shift, ctx.form)
            if found is not None:
                return None, *found
        return None, *_formula_gradients(dy, saved, ctx.form)


class FormulaFunction(_Function):
    """The formula, saving the tensors that the kernel saves.

    A checkpoint needs the same ones from both its passes, and only one may get the kernel.
    """

    @staticmethod
    def forward(ctx: Any, form: Form, *inputs: Any) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(*inputs)
        x, alpha, weight, bias, shift = inputs
        return formula(x, alpha, weight, bias, shift, form)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_formula_gradients(dy, ctx.saved_tensors, ctx.form)


class SumFunction(_Function):
    """x + residual, as the fused kernel computed it."""

    @staticmethod
    def forward(ctx: Any, done: tuple[Tensor], x: Tensor, residual: Tensor) -> Tensor:
        return done[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, gradient, gradient
