"""Tells a trained model from a newly initialised one."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor, nn

from dyt.model.norms import Norm

_SAMPLED_MATRICES, _SAMPLED_SIDE = 9, 256
# Random matrices stay near 1 on this scale, and those of real trained models reach 2 or more.
_TRAINED_SPIKE = 1.5


def sign_of_training(model: nn.Module, norms: list[Norm]) -> str | None:
    """Describes the evidence that the model has been trained, or returns None."""
    weights = {n.name: n.weight for n in norms if n.weight is not None and not n.weight.is_meta}
    for name, weight in weights.items():
        if weight.min() != weight.max():
            return f"the weight of {name} differs from channel to channel"
    if weights:
        return None
    layers = (m.weight for m in model.modules() if isinstance(m, nn.Linear))
    plain = (w for w in layers if type(w) is nn.Parameter and not w.is_meta and min(w.shape) >= 32)
    spikes = [_top_singular_ratio(matrix) for matrix in itertools.islice(plain, _SAMPLED_MATRICES)]
    if spikes and torch.tensor(spikes, device="cpu").quantile(0.5) > _TRAINED_SPIKE:
        return "its linear layers are far from random matrices"
    return None


def _top_singular_ratio(matrix: Tensor) -> float:
    """The largest singular value, over that of a random matrix with entries of the same size."""
    corner = matrix.detach()[:_SAMPLED_SIDE, :_SAMPLED_SIDE].to("cpu", torch.float32).nan_to_num()
    expected = float(corner.std()) * sum(map(math.sqrt, corner.shape))
    return float(torch.linalg.matrix_norm(corner - corner.mean(), 2)) / expected if expected else 0
