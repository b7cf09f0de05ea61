"""Measures the std and the saturation of a DyT's input, in the C++ core."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from dyt.common.tensors import local_shard
from dyt.layer import DyT
from dyt.model.batches import token_rows
from dyt.model.measuring import activity_of
from dyt.ops.formula import squash_input

# Past this share the layer passes little gradient. Healthy layers stay far below it.
COLLAPSED_SHARE = 0.5
_LARGEST_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Reading:
    alpha: float  # the mean, if there is one for each channel
    std: float
    saturated: float  # the share of inputs with |alpha * x| > 2
    is_finite: bool


def read(layer: nn.Module, x: Tensor, channels_first: bool = False) -> Reading | None:
    """Measures a sample of `x`, or of this rank's shard of it. None if it has no values.

    A norm counts as a DyT whose alpha is 1.
    """
    x, alpha, shift = local_shard(x), torch.ones(1, device="cpu"), None
    if isinstance(layer, DyT):
        channels_first, alpha = layer.channels_first, local_shard(layer.alpha)
        shift = None if layer.shift is None else local_shard(layer.shift)
    if x.is_meta or x.is_nested or x.numel() == 0 or alpha.numel() == 0:
        return None
    # Whole tokens, so that every channel counts equally: a few channels make the tails.
    tokens = token_rows(x, alpha.shape, channels_first)
    rows = tokens.reshape(-1, tokens.shape[-1])
    step = math.ceil(rows.numel() / _LARGEST_SAMPLE)
    while math.gcd(step, len(rows)) > 1:  # or it could meet one position of every sequence
        step += 1
    sample = rows[::step].to("cpu", torch.float32)
    alpha, shift = _on_cpu(alpha), None if shift is None else _on_cpu(shift)
    inputs, arguments = activity_of(sample), activity_of(squash_input(sample, alpha, shift, False))
    mean_alpha = float(alpha.mean())
    is_finite = inputs.non_finite == 0 and math.isfinite(mean_alpha)
    return Reading(mean_alpha, inputs.std, arguments.saturated_share, is_finite)


def _on_cpu(values: Tensor) -> Tensor:
    return debug_unwrap(values).detach().flatten().cpu()
