"""Splits the user's batches into a few to validate on, and an endless stream to train on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from dyt.model.batches import Batch, checked
from dyt.model.runner import split

_ONE_IN, _MOST_HELD_OUT = 8, 8
_MAX_REMEMBERED_BYTES = 2**30


def validation_and_stream(batches: Iterable[Batch]) -> tuple[list[Batch], Iterator[Batch]]:
    """With fewer than eight batches none can be spared, and all serve for both."""
    epoch = checked(batches)
    looked_at = len(batches) if isinstance(batches, Sequence) else _ONE_IN * _MOST_HELD_OUT
    start = list(itertools.islice(epoch, max(looked_at, 1)))
    _, places = split(range(len(start)), one_in=_ONE_IN, most=_MOST_HELD_OUT)
    places = places if len(start) >= _ONE_IN else []

    def training(all_batches: Iterable[Batch]) -> Iterator[Batch]:
        return (batch for i, batch in enumerate(all_batches) if i not in places)

    def stream() -> Iterator[Batch]:
        remembered, size = [], 0
        for batch in training(itertools.chain(start, epoch)):
            # An iterator gives only one epoch.
            if isinstance(batches, Iterator) and size <= _MAX_REMEMBERED_BYTES:
                remembered.append(batch)
                size += sum(value.nbytes for value in batch.values() if isinstance(value, Tensor))
            yield batch
        while True:
            yield from remembered or training(checked(batches))

    return [start[place] for place in places] or start, stream()
