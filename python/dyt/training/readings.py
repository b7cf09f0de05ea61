"""Measures the std and the saturation of a DyT's input, in the C++ core."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from dyt._core.activity import Activity
from dyt.common.tensors import local_shard
from dyt.layer import DyT

# Past this share the layer passes little gradient. Healthy layers stay far below it.
COLLAPSED_SHARE = 0.5
_LARGEST_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Reading:
    alpha: float
    std: float
    saturated: float  # the share of inputs with |alpha * x| > 2
    is_finite: bool


def read(layer: nn.Module, x: Tensor, channels_first: bool = False) -> Reading | None:
    """Measures a sample of `x`, or of this rank's shard of it. None if it has no values.

    A norm counts as a DyT whose alpha is 1.
    """
    x, scalars = local_shard(x), [torch.ones(1, device="cpu"), torch.zeros(1, device="cpu")]
    if isinstance(layer, DyT):
        channels_first, scalars[0] = layer.channels_first, local_shard(layer.alpha)
        scalars[1] = scalars[1] if layer.shift is None else local_shard(layer.shift)
    if x.is_meta or x.is_nested or x.numel() == 0 or scalars[0].numel() == 0:
        return None
    # Whole tokens, so that every channel counts equally: a few channels make the tails.
    tokens = x.movedim(1, -1) if channels_first else x
    rows = tokens.reshape(-1, tokens.shape[-1])
    step = math.ceil(rows.numel() / _LARGEST_SAMPLE)
    while math.gcd(step, len(rows)) > 1:  # or it could meet one position of every sequence
        step += 1
    sample = rows[::step].to("cpu", torch.float32).contiguous()
    slope, shift = (float(debug_unwrap(scalar).flatten()[0]) for scalar in scalars)
    activity = Activity()
    activity.add(sample, slope, shift)
    is_finite = activity.non_finite == 0 and math.isfinite(slope)
    return Reading(slope, activity.std, activity.saturated_share, is_finite)
