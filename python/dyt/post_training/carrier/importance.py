"""Measures how much the model's output depends on each token at each norm.

Most patches or frames hardly matter. Whisper pads a word to 30 seconds, so a fit that counts all
frames alike learns the silence.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, Call, looking, run, watching
from dyt.analysis.checking import guessing
from dyt.analysis.outputs import read_output
from dyt.common.modes import unfused
from dyt.post_training.carrier.streams import Stage, Stream
from dyt.post_training.products import fast_products

# Only tokens that stand out count for more: weights on all would leave fewer examples in effect.
_NOTABLE, _MOST = 4, 12
_FIRST = 6  # the first token of the output may be a class token


def trust(model: nn.Module, streams: Sequence[Stream], batch: Batch) -> dict[Stage, Tensor]:
    """The factor on each token's error, from the gradient that noise on the output sends to it.

    Empty if the model has no gradient.
    """
    stages = {stage.norms[0].module: stage for stream in streams for stage in stream.stages}
    factors: dict[Stage, Tensor] = {}
    leaves: list[Tensor] = []

    def follow(call: Call, _: Tensor, y: Tensor) -> Tensor:
        stage = stages[call[0]]

        def keep(gradient: Tensor) -> None:
            weight = stage.norms[0].weight
            gradient = gradient.float() if weight is None else gradient.float() * weight
            square = gradient.square().sum(dim=-1).flatten()
            if 0 < square.mean() < torch.inf:
                factors[stage] = (square / (_NOTABLE * square.mean())).clamp(1, _MOST)

        if not y.requires_grad:
            leaves.append(y.requires_grad_())
        y.register_hook(keep)
        return y

    with guessing(), looking(model), _differentiable(model), watching(stages, replace=follow):
        output = read_output(run(model, batch), model, batch)
        noise = torch.randn(output.values.shape, generator=torch.Generator().manual_seed(0))
        noise = noise.to(output.values) * output.real[..., None]
        noise[:, 0] *= _FIRST
        torch.autograd.grad(output.values, leaves, noise, allow_unused=True)
    return factors


@contextlib.contextmanager
def _differentiable(model: nn.Module) -> Iterator[None]:
    """With frozen weights, so that the pass keeps nothing for their gradients."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad_(False)
        with unfused(), torch.enable_grad(), fast_products(model):
            yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
