"""How much of each DyT's input falls on the flat ends of its curve."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dyt._core.activity import Activity
from dyt.layer import DyT


@dataclass(frozen=True)
class Saturation:
    """One DyT, over all tokens that are not padding."""

    name: str
    alpha: float
    tokens: int
    std: float  # of the input
    saturated: float  # the share of elements with |alpha * x + shift| > 2
    peak: float  # the largest |alpha * x + shift|


class SaturationMeter:
    def __init__(self, name: str, layer: DyT) -> None:
        self._name, self._activity = name, Activity()
        self._alpha = layer.alpha.item()
        self._shift = 0.0 if layer.shift is None else layer.shift.item()
        self.tokens, self._peak = 0, 0.0

    def see(self, tokens: Tensor, real: Tensor | None) -> None:
        rows = tokens.reshape(-1, tokens.shape[-1]).to("cpu", torch.float32).contiguous()
        rows = rows if real is None else rows[real]
        if not len(rows):
            return
        self._activity.add(rows, self._alpha, self._shift)
        if self._activity.non_finite:
            raise ValueError(
                f"the input of {self._name} has a NaN or an infinity; check the batches"
            )
        ends = (abs(self._alpha * end.item() + self._shift) for end in rows.aminmax())
        self.tokens, self._peak = self.tokens + len(rows), max(self._peak, *ends)

    def result(self) -> Saturation:
        std, saturated = self._activity.std, self._activity.saturated_share
        return Saturation(self._name, self._alpha, self.tokens, std, saturated, self._peak)
