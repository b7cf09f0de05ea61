"""Measures the std and the saturation of a DyT's input, in the C++ core."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dyt._core.activity import Activity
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


def read(layer: DyT, x: Tensor) -> Reading | None:
    """Measures a sample of `x`, or of this rank's shard of it. None if it has no values."""
    x, alpha = _local(x), _local(layer.alpha)
    if x.is_meta or x.is_nested or x.numel() == 0 or alpha.numel() == 0:
        return None
    with torch.no_grad():
        # Whole tokens, so that every channel counts equally: a few channels make the tails.
        tokens = x.movedim(1, -1) if layer.channels_first else x
        rows = tokens.reshape(-1, tokens.shape[-1])
        step = math.ceil(rows.numel() / _LARGEST_SAMPLE)
        while math.gcd(step, len(rows)) > 1:  # or it could meet one position of every sequence
            step += 1
        sample = rows[::step].to("cpu", torch.float32).contiguous()
        slope = float(alpha)
        shift = 0.0 if layer.shift is None else float(_local(layer.shift))
    activity = Activity()
    activity.add(sample, slope, shift)
    is_finite = activity.non_finite == 0 and math.isfinite(slope)
    return Reading(slope, activity.std, activity.saturated_share, is_finite)


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
