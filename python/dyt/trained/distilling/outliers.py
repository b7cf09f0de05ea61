"""A penalty on the few huge activations that would leave all the others a code or two of int8."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# A token's largest value may be this many times the median token's, at no cost.
_ALLOWED = 2.0
_WEIGHT = 0.02
_TOKENS = 4  # the worst, of each layer's output


@contextlib.contextmanager
def penalising(model: nn.Module) -> Iterator[Callable[[], Tensor]]:
    """Yields the penalty on the outputs of the linear layers that have run inside it."""
    terms = [torch.zeros(())]

    def add(_: nn.Module, __: Any, output: Tensor) -> None:
        rows = output.reshape(-1, output.shape[-1])
        if len(rows) > 2 * _TOKENS:
            with torch.no_grad():
                peaks = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).float()
                allowed = _ALLOWED * peaks.median() + 1e-12
            worst = rows[peaks.topk(_TOKENS).indices].float().abs()
            terms.append((worst / allowed).clamp(min=1).log().square().sum(dim=1).mean())

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(add))
        yield lambda: _WEIGHT * sum(terms[1:], terms[0])
