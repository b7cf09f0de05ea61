"""The one way in which examples, or batches, are held out of a fit."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def split(
    items: Sequence[Item], *, one_in: int, most: int, key: Callable[[Item], str] | None = None
) -> tuple[list[Item], list[Item]]:
    """The items to fit on, and those to hold out: `one_in` so many, at least 1 and at most `most`.

    Items with the same `key` count as one, and stay together. They are ordered by the keys' hashes,
    so few change sides when others come or go. With no key, the held-out items are evenly spaced.
    A lone item is not held out.
    """
    groups: dict[bytes | int, list[Item]] = {}
    for place, item in enumerate(items):
        name = hashlib.sha256(key(item).encode()).digest() if key else place
        groups.setdefault(name, []).append(item)
    names = sorted(groups)
    count = min(max(len(names) // one_in, 1), most, len(names) - 1)
    if count < 1:
        return list(items), []
    stride = 1 if key else len(names) // count
    held_out = names[stride - 1 :: stride][:count]
    fitted = sorted(groups.keys() - held_out)
    return [x for n in fitted for x in groups[n]], [x for n in held_out for x in groups[n]]
