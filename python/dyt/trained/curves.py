"""Hands a norm's inputs to the core's streaming statistics."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from dyt._core.fit import Curve
from dyt.model.batches import token_rows
from dyt.model.norms import Norm


def new_curve(norm: Norm) -> Curve:
    return Curve(norm.kind == "layernorm", math.prod(norm.normalized_shape), norm.eps)


def tokens_of(norm: Norm, x: Tensor) -> Tensor:
    tokens = token_rows(x.detach(), norm.normalized_shape, norm.channels_first)
    if tokens.shape[-1] != math.prod(norm.normalized_shape):
        raise ValueError(
            f"{norm.name} normalises {norm.normalized_shape}, but a batch gave it {tuple(x.shape)}"
        )
    return tokens


def real_rows(norm: Norm, x: Tensor, real: Tensor | None) -> Tensor:
    """The tokens of `x` that are not padding, as float32 rows on the CPU."""
    tokens = tokens_of(norm, x)
    rows = tokens.reshape(-1, tokens.shape[-1]).to("cpu", torch.float32).contiguous()
    return rows if real is None else rows[real]


def normalised(norm: Norm, rows: Tensor) -> Tensor:
    """The norm's output, before its weight and bias."""
    normalise = nn.functional.layer_norm if norm.kind == "layernorm" else nn.functional.rms_norm
    return normalise(rows, [rows.shape[1]], eps=norm.eps)


def add(curve: Curve, norm: Norm, rows: Tensor) -> None:
    try:
        curve.add(rows)
    except ValueError:
        raise ValueError(
            f"the input of {norm.name} has a NaN, an infinity or a value past 1e30; check the "
            "batches, and run the model in float32 if it overflows in half precision"
        ) from None
