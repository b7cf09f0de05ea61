"""Measures conversions of a model on held-out batches. src/convert/choice.hpp chooses by that."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from dyt.layer import DyT
from dyt.model.batches import Batch, few_examples
from dyt.model.dummy_inputs import argument_names
from dyt.model.runner import Runner, inspecting, split, tapping
from dyt.model.variations import variations
from dyt.tasks.encoding import Encoded
from dyt.tasks.quality import OtherShape, Reference
from dyt.tasks.task import Task
from dyt.trained.precision import running_in

Layers = dict[nn.Module, DyT]

_ONE_IN, MOST_HELD_OUT = 8, 4
# Of each held-out batch, since the original's outputs are kept.
_EXAMPLES, _TOKENS = 32, 512
_LONG_TEXT = 64  # has enough tokens to judge by alone


def hold_out(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """The batches to fit on, and those to judge by. A lone batch is divided, if it can be."""
    if len(batches) > 1:
        return split(batches, one_in=_ONE_IN, most=MOST_HELD_OUT)
    (batch,) = batches
    if few_examples(batch, torch.arange(1)) is batch:
        return batches, []
    places = split(range(len(next(iter(batch.values())))), one_in=_ONE_IN, most=_EXAMPLES)
    fitted, held_out = (few_examples(batch, torch.tensor(each)) for each in places)
    return [fitted], [held_out]


def _trimmed(batch: Batch) -> Batch:
    ids = batch.get("input_ids")
    length = ids.shape[-1] if isinstance(ids, Tensor) else 1
    count = 1 if length >= _LONG_TEXT else min(_TOKENS // length, _EXAMPLES)
    return few_examples(batch, torch.arange(count))


def batches_to_judge_carrier(batches: list[Batch]) -> list[Batch]:
    """To judge a carrier by. Two long texts tell as much as four."""
    ids = batches[0].get("input_ids")
    return batches[:2] if isinstance(ids, Tensor) and ids.shape[-1] >= _LONG_TEXT else batches


class Judge:
    """Remembers the original's outputs, and gives the distance of `model` as it is later."""

    def __init__(
        self, task: Task, model: nn.Module, batches: Sequence[Batch], dtype: torch.dtype | None
    ) -> None:
        self._model, self._dtype = model, dtype
        trimmed = (Encoded(_trimmed(batch)) for batch in batches)
        with inspecting(task.model), running_in(task.model, None):
            self._reference = Reference(task, trimmed, writes=False, remembers_all=True)

    def distances(self, layers: Layers | None = None) -> list[float]:
        """By each measure that decides, in `dtype`, with any `layers` in their norms' places.

        Each is 1 at the limit of the verdict "close".
        """
        layers = layers or {}
        with inspecting(self._model), running_in(self._model, self._dtype, layers.values()):
            try:
                quality = self._reference.compare(self._model, context=substituted(layers))
            except OtherShape:  # as when a router sends other tokens on
                return [math.inf]
        return quality.comparison.distances


def substituted(layers: Layers) -> Callable[[], contextlib.AbstractContextManager[None]]:
    return lambda: tapping(layers, replace=lambda call, x, _: layers[call[0]](x))


def with_variations(model: nn.Module, batches: Sequence[Batch]) -> Iterator[Batch]:
    """The batches, and the first with another batch size, another length, and padding."""
    yield from batches
    example = few_examples(batches[0], torch.arange(2))
    varied = (inputs for _, inputs in variations(example, argument_names(model.forward)))
    yield from filter(Runner(model).accepts, varied)
