"""A tensor that has only been moved about, as the place in its source of each of its values.

Reshapes, slices and transposes then cost nothing until an operator needs the result, and any chain
of them becomes one of each at most.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dyt.export.editing import Array
from dyt.export.integer.flatbuffer import Tensor


class View(NamedTuple):
    source: Tensor
    places: Array

    @classmethod
    def of(cls, tensor: Tensor) -> View:
        places = np.arange(math.prod(tensor.shape), dtype=np.int32)
        return cls(tensor, places.reshape(tensor.shape))

    def moved(self, move: Callable[..., Array], *arguments: Any) -> View:
        return View(self.source, move(self.places, *arguments))

    def compact(self) -> View:
        """With a size of 1 on each axis along which it only repeats."""
        cut = tuple(slice(None if stride else 1) for stride in self.places.strides)
        return View(self.source, self.places[cut] if cut else self.places)

    def order(self) -> list[int]:
        """Its axes as they lie in the source, from the outermost. Those of size 1 stay put."""
        axes = [axis for axis, size in enumerate(self.places.shape) if size > 1]
        steps = {axis: -np.ptp(np.moveaxis(self.places, axis, -1).flat[:2]) for axis in axes}
        ordered = iter(sorted(axes, key=steps.__getitem__))
        return [next(ordered) if axis in steps else axis for axis in range(self.places.ndim)]


class Route(NamedTuple):
    """Reshape the source to `shape`, take `sizes` from `starts`, and transpose that by `order`."""

    shape: list[int]
    starts: list[int]
    sizes: list[int]
    order: list[int]


def route_to(view: View) -> Route | None:
    """None if its places are no regular grid."""
    rest = view.places.ravel()
    runs: list[tuple[int, int]] = []  # each a step and a count, from the outermost
    while len(rest) > 1:
        steps = np.diff(rest)
        count = int(np.argmax(steps != steps[0]) + 1 if np.ptp(steps) else len(rest))
        if (
            steps[0] <= 0
            or len(rest) % count
            or np.any(np.diff(rest.reshape(-1, count)) != steps[0])
        ):
            return None
        runs.insert(0, (int(steps[0]), count))
        rest = rest[::count]
    grid = sorted(runs if any(step == 1 for step, _ in runs) else [*runs, (1, 1)], reverse=True)
    spans = [math.prod(view.source.shape), *(step for step, _ in grid)]
    if any(span % step for span, (step, _) in zip(spans, grid, strict=False)):
        return None
    shape = [span // step for span, (step, _) in zip(spans, grid, strict=False)]
    starts, sizes = list(map(int, np.unravel_index(rest[0], shape))), [count for _, count in grid]
    if np.any(np.add(starts, sizes) > shape):
        return None
    order = [grid.index(run) for run in runs]
    return Route(shape, starts, sizes, order + [len(order)] * (len(grid) - len(order)))
