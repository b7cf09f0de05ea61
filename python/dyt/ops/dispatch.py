"""Chooses the path for each call. The eager one is written for its overhead."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from dyt._core.layer import add_forward as kernel_add_forward
from dyt._core.layer import backend as kernel_backend
from dyt._core.layer import forward as kernel_forward
from dyt.common.torch_internals import is_watched
from dyt.ops import node
from dyt.ops.autograd import DyTFunction, FormulaFunction, SumFunction, suits_a_function
from dyt.ops.checks import PLAIN_TYPES, check_arguments, check_residual
from dyt.ops.first_use import trusted, warn_of_formula
from dyt.ops.formula import Form, formula


class _UnloadedNode:
    """The first test of its truth puts the node in its place, so that later calls pay nothing."""

    def __bool__(self) -> bool:
        global node_apply
        node_apply = node.load()
        return node_apply is not None


node_apply: Any = _UnloadedNode()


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
        records = is_grad_enabled()
        if records and node_apply:
            y: Tensor | None = node_apply(x, alpha, weight, bias, shift, form)
            if y is not None:
                return y
        y = kernel_forward(x, alpha, weight, bias, shift, form)
        if y is not None:
            if records:
                y = DyTFunction.apply((y, form), x, alpha, weight, bias, shift)
            return y
    return _without_kernel(x, alpha, weight, bias, shift, form)


def _without_kernel(x: Tensor, *rest: Any) -> Tensor:
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", apply, (x, *rest), {})
    if isinstance(x, Tensor) and x.is_nested and x.layout == torch.strided:
        # These have no shape, and few operations. TransformerEncoder makes them.
        return torch.nested.as_nested_tensor([apply(part, *rest) for part in x.unbind()])
    check_arguments(x, *rest)
    if is_dynamo_compiling():
        return formula(x, *rest)
    return _eager_formula(rest[-1], x, *rest[:-1])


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
    total = x + residual
    return apply(total, alpha, weight, bias, shift, form), total


def backend() -> str:
    """Names the CPU kernels in use, which are chosen for the processor at run time.

    Returns:
        The vector library and the instruction set, such as "highway-avx2" or "portable-neon".

    Examples:
        >>> import dyt
        >>> dyt.backend().startswith(("highway-", "portable-"))
        True
    """
    return kernel_backend()
