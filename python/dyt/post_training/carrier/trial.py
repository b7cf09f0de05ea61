"""Holds batches out of the fit, and measures on them how close a conversion comes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, few_examples
from dyt.post_training.carrier.data import MAX_BATCHES
from dyt.post_training.carrier.streams import refuse
from dyt.post_training.fitting import Layers
from dyt.post_training.precision import running_in
from dyt.post_training.promise import measures, output_with

HELD_OUT = 2
# Of each held-out batch, since the original's outputs are kept.
_EXAMPLES, _TOKENS = 8, 1024


class Split(NamedTuple):
    fitted: list[Batch]
    held_out: list[Batch]


def split(batches: list[Batch]) -> Split | None:
    """None if nothing can be held out: there is one batch, and it cannot be divided."""
    if len(batches) > 1:
        count = min(max(len(batches) // 8, 1), HELD_OUT)
        return Split(batches[:-count][:MAX_BATCHES], list(map(_trimmed, batches[-count:])))
    (batch,) = batches
    if few_examples(batch, torch.arange(1)) is batch:
        return None
    size = len(next(iter(batch.values())))
    fitted, held_out = torch.arange(size).tensor_split([size - max(size // 8, 1)])
    return Split([few_examples(batch, fitted)], [_trimmed(few_examples(batch, held_out))])


def _trimmed(batch: Batch) -> Batch:
    ids = batch.get("input_ids")
    length = ids.shape[-1] if isinstance(ids, Tensor) else 1
    return few_examples(batch, torch.arange(min(max(_TOKENS // length, 1), _EXAMPLES)))


class Judge:
    """Remembers the model's outputs, and gives its later error when it runs in `dtype`."""

    def __init__(self, model: nn.Module, batches: list[Batch], dtype: torch.dtype | None) -> None:
        self._model, self._batches, self._dtype = model, batches, dtype
        try:
            with running_in(model, None):
                self._wanted = [output_with(model, batch, {}) for batch in batches]
        except TypeError:
            refuse("its output holds no tensor by which to check the result")

    def error(self, layers: Layers) -> float:
        """With each of `layers` in the place of its norm."""
        with running_in(self._model, self._dtype, layers.values()):
            outputs = (output_with(self._model, batch, layers) for batch in self._batches)
            errors = torch.stack(list(map(measures, outputs, self._wanted)))
        return float(errors[:, 0].mean().nan_to_num(torch.inf, torch.inf))
