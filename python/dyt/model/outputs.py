"""Reads what a model returns, whatever its task, and how far one output is from another."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dyt.model.batches import Batch
from dyt.model.padding import real_outputs

OutputKind = Literal["logits", "states", "values"]


class NoTensor(TypeError):
    pass


@dataclass(frozen=True)
class Output:
    kind: OutputKind
    values: Tensor  # float32: examples x tokens x features
    real: Tensor  # examples x tokens, false at padding

    def mean(self) -> Tensor:
        """Over each example's real tokens."""
        real = self.real[..., None]
        return self.values.where(real, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)

    def first(self) -> Tensor:
        """Each example's first real token."""
        return self.values.take_along_dim(self.real.long().argmax(dim=1)[:, None, None], 1)[:, 0]


def with_all_tokens(kind: OutputKind, values: Tensor) -> Output:
    return Output(kind, values, torch.ones_like(values[..., 0], dtype=torch.bool))


def read_output(output: Any, model: nn.Module, batch: Batch) -> Output:
    """Logits if the model names any, else its last hidden states, else its first tensor."""
    kind: OutputKind = "values"
    values = None
    if isinstance(output, Mapping):
        if isinstance(output.get("logits"), Tensor):
            values = output["logits"]
            # A lone score has no distribution, and a picture of logits has its classes first.
            values = values.movedim(1, -1) if values.dim() == 4 else values
            kind = "logits" if values.shape[-1] > 1 else "values"
        elif isinstance(output.get("start_logits"), Tensor):
            values = torch.stack([output["start_logits"], output["end_logits"]], dim=-1)
        elif isinstance(output.get("last_hidden_state"), Tensor):
            values, kind = output["last_hidden_state"], "states"
            values = values.movedim(1, -1) if values.dim() == 4 else values
    if values is None:
        values = _first_tensor(output)
    if values is None:
        raise NoTensor(
            f"the model returned a {type(output).__name__} with no floating-point tensor in it; "
            "pass a loss that compares the two models' outputs"
        )
    if values.dim() < 3:
        values = values.reshape(len(values) if values.dim() else 1, 1, -1)
    values = values.flatten(1, -2).float()
    real = real_outputs(model, batch, tuple(values.shape[:2]))
    if real is None:
        return with_all_tokens(kind, values)
    return Output(kind, values, real.view(values.shape[:2]).to(values.device))


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, Mapping):
        output = [value for key, value in output.items() if key != "loss"]
    found = map(_first_tensor, output) if isinstance(output, (list, tuple)) else ()
    return next((tensor for tensor in found if tensor is not None), None)


def rms_change(found: Tensor, wanted: Tensor) -> float:
    """The rms of the difference, as a share of `wanted`'s. A new NaN makes it infinite."""
    is_same = (found == wanted) | (found.isnan() & wanted.isnan())
    if is_same.all():
        return 0.0
    share = (found - wanted)[~is_same].norm() / wanted[wanted.isfinite()].norm()
    return float(share.nan_to_num(math.inf, math.inf))


def largest_change(found: Tensor, wanted: Tensor) -> float:
    """The largest difference, as a share of `wanted`'s largest value. Its NaNs do not count."""
    differs = (found != wanted) & ~wanted.isnan()
    if not differs.any():
        return 0.0
    largest = wanted.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)
    return float(((found - wanted)[differs].abs().max() / largest).nan_to_num(math.inf, math.inf))
