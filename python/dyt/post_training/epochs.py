"""Splits the user's batches into a few to validate on, and an endless stream to train on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from dyt.analysis.batches import Batch, checked

_MAX_HELD_OUT = 8
_ONE_IN = 8
_MAX_REMEMBERED_BYTES = 2**30


def split(batches: Iterable[Batch]) -> tuple[list[Batch], Iterator[Batch]]:
    """With fewer than eight batches none can be spared, and all serve for both."""
    stride = _ONE_IN
    if isinstance(batches, Sequence):
        stride = max(stride, len(batches) // _MAX_HELD_OUT)
    places = range(stride - 1, stride * _MAX_HELD_OUT, stride)
    epoch = checked(batches)
    start = list(itertools.islice(epoch, places.stop))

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

    return start[places.start :: stride] or start, stream()
