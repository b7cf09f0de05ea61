"""Makes new pictures from a few, for distilling, in which the original labels them."""

from __future__ import annotations

import collections
import random
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dyt.model.batches import Batch

_KEY = "pixel_values"
_POOL = 64  # recent pictures, from which the others in a mixture are drawn
_SMALLEST_SIDE = 0.4  # of a crop, as a share of the picture's
_BLENDED, _PASTED = (
    0.3,
    0.3,
)  # the shares that are blended with another picture, or get a part of one
_COLOUR_CHANGE = 0.2  # the most, in each channel's contrast and brightness


def varied(batches: Iterator[Batch], seed: int) -> Iterator[Batch]:
    """Each picture cropped, and perhaps mirrored, recoloured or mixed. Other data is left."""
    rng = random.Random(seed)
    pool: collections.deque[Tensor] = collections.deque(maxlen=_POOL)
    for batch in batches:
        pictures = batch.get(_KEY)
        if batch.keys() != {_KEY} or not isinstance(pictures, Tensor) or pictures.dim() != 4:
            yield batch
            continue
        pool.extend(pictures)
        yield {_KEY: torch.stack([_mixed(each, rng.choice(pool), rng) for each in pictures])}


def _box(height: int, width: int, least: float, rng: random.Random) -> tuple[slice, slice]:
    side = rng.uniform(least, 1)
    sizes = (max(round(n * min(side * rng.uniform(0.85, 1.15), 1)), 1) for n in (height, width))
    rows, columns = (
        slice(start := rng.randint(0, n - size), start + size)
        for n, size in zip((height, width), sizes, strict=True)
    )
    return rows, columns


def _cropped(picture: Tensor, size: torch.Size, rng: random.Random) -> Tensor:
    rows, columns = _box(picture.shape[1], picture.shape[2], _SMALLEST_SIDE, rng)
    crop = nn.functional.interpolate(picture[None, :, rows, columns], size, mode="bicubic")[0]
    if rng.random() < 0.5:
        changes = [rng.uniform(-_COLOUR_CHANGE, _COLOUR_CHANGE) for _ in range(2 * len(crop))]
        contrast, brightness = crop.new_tensor(changes).view(2, -1, 1, 1)
        crop = crop * (1 + contrast) + brightness * crop.std()
    return crop.flip(2) if rng.random() < 0.5 else crop


def _mixed(picture: Tensor, other: Tensor, rng: random.Random) -> Tensor:
    size, draw = picture.shape[1:], rng.random()
    crop = _cropped(picture, size, rng)
    if draw < _BLENDED:
        return crop.lerp(_cropped(other, size, rng), rng.uniform(0, 0.5))
    if draw < _BLENDED + _PASTED:
        rows, columns = _box(size[0], size[1], _SMALLEST_SIDE, rng)
        crop[:, rows, columns] = _cropped(other, crop[:, rows, columns].shape[1:], rng)
    return crop
