"""Errors with gradients, for distilling. What is reported comes from the core's measures."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(teacher || student) in nats, from logits along the last axis."""
    wanted = teacher.log_softmax(dim=-1)
    terms = wanted.exp() * (wanted - student.log_softmax(dim=-1))
    return terms.where(wanted > -torch.inf, 0).sum(dim=-1)


def unexplained_variance(y: Tensor, wanted: Tensor, real: Tensor | None) -> Tensor:
    """The mean square error, as a share of how much `wanted` varies from token to token."""
    y = y.reshape(-1, y.shape[-1])
    wanted = wanted.reshape(y.shape).to(y.device, torch.float32)
    if real is not None:
        places = real.to(y.device).flatten().nonzero().flatten()
        y, wanted = y.index_select(0, places), wanted.index_select(0, places)
    square = torch.linalg.vector_norm(wanted).square() / max(wanted.numel(), 1)
    mean_square = wanted.mean(dim=0).square().mean()
    # The floor is for a lone token, or tokens that are all alike.
    variance = torch.maximum(square - mean_square, 0.02 * square) + 1e-20
    return nn.functional.mse_loss(y.float(), wanted) / variance


def cosine_error(y: Tensor, wanted: Tensor) -> Tensor:
    """Of examples x embeddings x features: the mean over the examples, summed over embeddings."""
    return (1 - torch.cosine_similarity(y, wanted.to(y.device), dim=-1)).mean(dim=0).sum()
