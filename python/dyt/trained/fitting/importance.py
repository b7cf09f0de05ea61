"""Measures how much the model's output depends on each token at each norm."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from dyt.common.errors import trying_quietly
from dyt.model.batches import Batch, Call
from dyt.model.norms import Norm
from dyt.model.outputs import read_output
from dyt.model.runner import Runner, inspecting
from dyt.trained.fast_products import fast_products

_FIRST = 6  # the first token of the output may be a class token


def sensitivities(
    model: nn.Module, norms: Collection[Norm], batch: Batch
) -> dict[nn.Module, Tensor]:
    """For each token, the squared size of the gradient that noise on the output sends to it.

    Empty if the model has no gradient.
    """
    weights = {norm.module: norm.weight for norm in norms}
    squares: dict[nn.Module, Tensor] = {}
    leaves: list[Tensor] = []

    def follow(call: Call, _: Tensor, y: Tensor) -> Tensor:
        def keep(gradient: Tensor) -> None:
            weight = weights[call[0]]
            gradient = gradient.float() if weight is None else gradient.float() * weight
            squares[call[0]] = gradient.square().sum(dim=-1).flatten().cpu()

        if not y.requires_grad:
            leaves.append(y.requires_grad_())
        y.register_hook(keep)
        return y

    runner = Runner(model, {norm.module: norm for norm in norms})
    with trying_quietly(), inspecting(model), _differentiable(model):
        output = read_output(runner.run(batch, replace=follow), model, batch)
        noise = torch.randn(output.values.shape, generator=torch.Generator().manual_seed(0))
        noise = noise.to(output.values) * output.real[..., None]
        noise[:, 0] *= _FIRST
        torch.autograd.grad(output.values, leaves, noise, allow_unused=True)
    # In one piece, since many small tensors would keep the pass's memory from being used again.
    joined = torch.cat([torch.empty(0), *squares.values()])
    return dict(zip(squares, joined.split([len(each) for each in squares.values()]), strict=True))


@contextlib.contextmanager
def _differentiable(model: nn.Module) -> Iterator[None]:
    """With frozen weights, so that the pass keeps nothing for their gradients."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        with torch.enable_grad(), fast_products(model):
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
