"""Draws the batches that calibration uses, so that the order of the data does not matter."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator

import torch
from torch import Tensor

from dyt.common.tensors import tensors_in
from dyt.model.batches import Batch, checked

_MAX_READ = 2048  # of an iterable that has no length, and so may have no end


def all_of(batches: Iterable[Batch]) -> Iterator[Batch]:
    return itertools.islice(checked(batches), max(operator.length_hint(batches), _MAX_READ))


def draw(batches: Iterable[Batch], count: int) -> tuple[Batch, list[Batch]]:
    """The first batch, and the sample: one of each kind, then those with the lowest hashes."""
    rest = all_of(batches)
    first = dict(next(rest))
    lowest: list[tuple[bytes, Batch]] = []
    kinds: dict[Hashable, tuple[bytes, Batch]] = {}
    for batch in itertools.chain([first], rest):
        kind = _kind(batch)
        entry = (_digest(batch, kind), dict(batch))
        kinds[kind] = min(kinds.get(kind, entry), entry, key=_first)
        kinds = dict(sorted(kinds.items(), key=lambda item: item[1][0])[: count // 2])
        lowest = sorted([*lowest, entry], key=_first)[:count]
    leading = list(kinds.values())
    others = [entry for entry in lowest if not any(entry is other for other in leading)]
    return first, [batch for _, batch in (leading + others)[:count]]


_first = operator.itemgetter(0)


def _kind(batch: Batch) -> Hashable:
    """Batches with other arguments, or other options, may take other branches."""

    def describe(value: object) -> object:
        if isinstance(value, Tensor):
            return value.dim(), value.dtype
        return value if isinstance(value, (bool, int, str)) else type(value)

    return tuple((key, describe(batch[key])) for key in sorted(batch))


def _digest(batch: Batch, kind: Hashable) -> bytes:
    digest = hashlib.sha256(repr(kind).encode())
    for x in tensors_in(dict(sorted(batch.items()))):
        if x.layout == torch.strided and not x.is_nested:
            values = x.detach().flatten()
            digest.update(repr(values[:: len(values) // 1024 + 1].tolist()).encode())
    return digest.digest()
