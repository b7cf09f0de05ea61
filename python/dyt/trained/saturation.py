"""How much of each DyT's input falls on the flat ends of its curve."""

from __future__ import annotations

import torch
from torch import Tensor

from dyt._core.activity import Activity
from dyt.layer import DyT
from dyt.ops.formula import squash_input
from dyt.report.probe_results import Saturation


class SaturationMeter:
    def __init__(self, name: str, layer: DyT) -> None:
        self._name, self._inputs, self._arguments = name, Activity(), Activity()
        self._alpha = layer.alpha.detach().flatten().cpu()
        self._shift = None if layer.shift is None else layer.shift.detach().flatten().cpu()
        self.tokens, self._peak = 0, 0.0

    def see(self, tokens: Tensor, real: Tensor | None) -> None:
        rows = tokens.reshape(-1, tokens.shape[-1]).to("cpu", torch.float32).contiguous()
        rows = rows if real is None else rows[real]
        if not len(rows):
            return
        self._inputs.add(rows, 1.0, 0.0)
        if self._inputs.non_finite:
            raise ValueError(
                f"the input of {self._name} has a NaN or an infinity; check the batches"
            )
        arguments = squash_input(rows, self._alpha, self._shift, False)
        self._arguments.add(arguments, 1.0, 0.0)
        self.tokens += len(rows)
        self._peak = max(self._peak, arguments.abs().max().item())

    def result(self) -> Saturation:
        alpha, saturated = self._alpha.mean().item(), self._arguments.saturated_share
        return Saturation(self._name, alpha, self.tokens, self._inputs.std, saturated, self._peak)
