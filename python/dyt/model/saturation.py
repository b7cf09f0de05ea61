"""Measures a layer's input: its std, and how much of it falls on the flat ends of a DyT's curve."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from dyt._core.activity import Activity
from dyt.common.tensors import local_shard
from dyt.layer import DyT
from dyt.model.batches import token_rows
from dyt.model.measuring import even_sample
from dyt.ops.formula import squash_input

# Past this share the layer passes little gradient. Healthy layers stay far below it.
COLLAPSED_SHARE = 0.5


class Reading:
    """Of the tokens that were added. A norm counts as a DyT whose alpha is 1."""

    def __init__(self, layer: nn.Module) -> None:
        self._inputs, self._arguments = Activity(), Activity()
        self._alpha, self._shift = torch.ones(1, device="cpu"), None
        if isinstance(layer, DyT):
            self._alpha = _on_cpu(layer.alpha)
            self._shift = None if layer.shift is None else _on_cpu(layer.shift)
        self.alpha = float(self._alpha.mean())  # if there is one for each channel
        self.tokens = 0
        self.peak = 0.0  # the largest |alpha * x + shift|

    def add(self, rows: Tensor) -> None:
        """Takes float32 tokens on the CPU."""
        arguments = squash_input(rows, self._alpha, self._shift, False)
        self._inputs.add(rows.contiguous(), 1.0, 0.0)
        self._arguments.add(arguments.contiguous(), 1.0, 0.0)
        self.tokens += len(rows)
        self.peak = max(self.peak, float(arguments.abs().max()))

    @property
    def std(self) -> float:
        return self._inputs.std

    @property
    def saturated(self) -> float:
        """The share of inputs with |alpha * x + shift| > 2."""
        return self._arguments.saturated_share

    @property
    def is_finite(self) -> bool:
        return self._inputs.non_finite == 0 and math.isfinite(self.alpha)


def read_sample(layer: nn.Module, x: Tensor, channels_first: bool = False) -> Reading | None:
    """Measures a sample of `x`, or of this rank's shard of it. None if it has no values."""
    x, alpha = local_shard(x), torch.ones(1, device="cpu")
    if isinstance(layer, DyT):
        channels_first, alpha = layer.channels_first, local_shard(layer.alpha)
    if x.is_meta or x.is_nested or x.numel() == 0 or alpha.numel() == 0:
        return None
    # Whole tokens, so that every channel counts equally: a few channels make the tails.
    tokens, reading = token_rows(x, alpha.shape, channels_first), Reading(layer)
    reading.add(even_sample(tokens.reshape(-1, tokens.shape[-1])))
    return reading


def _on_cpu(values: Tensor) -> Tensor:
    return debug_unwrap(local_shard(values)).detach().flatten().cpu()
