"""Chooses the path for each call. The eager one is written for its overhead."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

import dyt.ops.library  # noqa: F401  (registers torch.ops.dyt)
from dyt._core.layer import add_forward as kernel_add_forward
from dyt._core.layer import forward as kernel_forward
from dyt.common.dtypes import mixes
from dyt.common.torch_internals import is_exporting, is_in_forward_mode, is_transformed, is_watched
from dyt.ops.autograd import DyTFunction, FormulaFunction, SumFunction, suits_a_function
from dyt.ops.checks import PLAIN_TYPES, check_arguments, check_residual
from dyt.ops.first_use import trusted, warn_of_formula
from dyt.ops.formula import Form, formula

# In a compiled graph, calling an operator costs more than Inductor's tanh of this many elements.
_FUSE_UP_TO = 2048


def _operator_may_run(x: Tensor, *others: Tensor | None) -> bool:
    if not is_compiling() or is_exporting() or is_transformed():
        return False
    # Imported here, where the compiler has loaded it anyway, since it brings in sympy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if not x.is_nested and statically_known_true(x.numel() <= _FUSE_UP_TO):
        return False
    return not is_in_forward_mode() and all(
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and not tensor.is_nested
        and mixes(x.dtype, tensor.dtype)
        for tensor in (x, *others)
        if tensor is not None
    )


def _eager_formula(form: Form, *inputs: Any) -> Tensor:
    x, alpha, weight, bias, shift = inputs
    if not is_watched() and (x.is_cuda or x.is_mps or x.is_xpu):
        warn_of_formula(x, form[2])
    has_kernel = type(x) in PLAIN_TYPES and (x.is_cpu or x.is_cuda)
    if has_kernel and is_grad_enabled() and suits_a_function(*inputs):
        y: Tensor = FormulaFunction.apply(form, *inputs)
        return y
    return formula(x, alpha, weight, bias, shift, form)


def apply(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
) -> Tensor:
    # Written out here and below, since a call would cost 1% of a small layer's time.
    plain = type(x) in PLAIN_TYPES and not is_dynamo_compiling() and not is_watched()
    if plain and (x.is_cpu or (x.is_cuda and trusted(x, form[2]))):
        y = kernel_forward(x, alpha, weight, bias, shift, form)
        if y is not None:
            if is_grad_enabled():
                y = DyTFunction.apply((y, form), x, alpha, weight, bias, shift)
            return y
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy(
            "call_function", apply, (x, alpha, weight, bias, shift, form), {}
        )
    if isinstance(x, Tensor) and x.is_nested and x.layout == torch.strided:
        # These have no shape, and few operations. TransformerEncoder makes them.
        parts = [apply(part, alpha, weight, bias, shift, form) for part in x.unbind()]
        return torch.nested.as_nested_tensor(parts)
    check_arguments(x, alpha, weight, bias, shift, form)
    if not _operator_may_run(x, alpha, weight, bias, shift):
        if is_dynamo_compiling():
            return formula(x, alpha, weight, bias, shift, form)
        return _eager_formula(form, x, alpha, weight, bias, shift)
    shape, channels_first, squash = form
    operator: Callable[..., Tensor] = torch.ops.dyt.forward.default
    if channels_first and len(shape) == 1 and not x.is_contiguous():
        last = x.movedim(1, -1)
        if last.is_contiguous():
            return operator(last, alpha, weight, bias, shift, 1, False, squash).movedim(-1, 1)
    return operator(x, alpha, weight, bias, shift, len(shape), channels_first, squash)


def apply_to_sum(
    residual: Tensor,
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
) -> tuple[Tensor, Tensor]:
    plain = type(x) in PLAIN_TYPES and not is_dynamo_compiling() and not is_watched()
    if plain and (x.is_cpu or (x.is_cuda and trusted(x, form[2]))):
        both = kernel_add_forward(residual, x, alpha, weight, bias, shift, form)
        if both is not None:
            y, total = both
            if is_grad_enabled():
                total = SumFunction.apply((total,), x, residual)
                y = DyTFunction.apply((y, form), total, alpha, weight, bias, shift)
            return y, total
    check_residual(x, residual)
    shape, channels_first, squash = form
    fused = not channels_first and residual.dtype == x.dtype
    if fused and _operator_may_run(x, residual, alpha, weight, bias, shift):
        check_arguments(x, alpha, weight, bias, shift, form)
        y, total = torch.ops.dyt.add_forward.default(
            residual, x, alpha, weight, bias, shift, len(shape), False, squash
        )
        return y, total
    total = x + residual
    return apply(total, alpha, weight, bias, shift, form), total
