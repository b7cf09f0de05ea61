"""The values that an integer tensor can hold, and rounding to them in a way that can be trained."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Functions of one value, and the inputs past which they are nearly constant.
TABLE_LIMITS = {
    "tanh": (-2.5, 2.5),
    "erf": (-2.0, 2.0),
    "sigmoid": (-6.0, 6.0),
    "gelu": (-4.0, math.inf),
    "relu": (0.0, math.inf),
    "hardtanh": (-math.inf, math.inf),
}
WEIGHT_LIMIT = 127
MASK_DEPTH = 255.0  # what a mask takes off a score
_MASKED = -1e4  # and below: a score that a mask has switched off
# A score this far below the best in its row gets a probability that rounds to 0.
_SCORE_DEPTH = 8.0
# Probabilities get 16 bits if rounding them to 8 changes a row's sum by this much, on average.
_LOST_PROBABILITY = 0.05
_OBSERVED = 1 << 16  # values of each batch, besides its extremes
_SMALLEST_STEP = 1e-12


class Range(NamedTuple):
    """The code c, from 0 to 2 ** bits - 1, stands for (c - zero) * step."""

    step: float
    zero: int
    bits: int = 8

    @classmethod
    def between(cls, low: float, high: float) -> Range:
        step = max((max(high, 0) - min(low, 0)) / 255, _SMALLEST_STEP)
        return cls(step, round(-min(low, 0) / step))

    def round(self, x: Tensor) -> Tensor:
        """As torch.fake_quantize_per_tensor_affine, whose CPU kernel takes five times as long."""
        low, high = -self.zero * self.step, (2**self.bits - 1 - self.zero) * self.step
        y = nn.functional.hardtanh(x if self.bits == 8 else x.float(), low, high)
        with torch.no_grad():
            y.div_(self.step).round_().mul_(self.step)
        return y


class Grid(nn.Module):
    """Rounds one tensor of the graph. While it has no range, it observes the tensor instead."""

    def __init__(self) -> None:
        super().__init__()
        self.range: Range | None = None
        self._seen: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        if self.range is not None:
            return self.range.round(x)
        self._seen.append(self._observe(x.detach().float()).cpu())
        return x

    def extremes(self) -> tuple[float, float]:
        low, high = torch.cat(self._seen).aminmax()
        return float(low), float(high)

    def choose(self, limits: tuple[float, float]) -> Range:
        """Chooses the range, which need not reach past `limits`."""
        seen, self._seen = torch.cat(self._seen), []
        if not seen.isfinite().all():
            raise ValueError("the model's activations are NaN or infinite on the calibration data")
        return self._choose(seen.clamp(*limits))

    def _observe(self, x: Tensor) -> Tensor:
        x = x.flatten()
        sample = torch.cat([x[:: len(x) // _OBSERVED | 1], torch.stack(x.aminmax())])
        return sample.clamp(min=_MASKED)

    def _choose(self, seen: Tensor) -> Range:
        if seen.min() == _MASKED:
            return Range.between(-MASK_DEPTH, float(seen.max()))
        # torch has deprecated it, and only int8 may depend on it.
        from torch.ao.quantization import HistogramObserver

        observer = HistogramObserver()
        observer(seen)
        step, zero = observer.calculate_qparams()
        return Range(float(step), int(zero))


class Scores(Grid):
    """A softmax's input, of which only the values near the best of each row matter."""

    def _observe(self, x: Tensor) -> Tensor:
        best = x.amax(dim=-1).flatten()
        return best[~(best <= _MASKED)]

    def _choose(self, seen: Tensor) -> Range:
        low, high = seen.quantile(torch.tensor([1e-3, 1 - 1e-4])).tolist()
        return Range.between(low - _SCORE_DEPTH, high)


class Probabilities(Grid):
    """A softmax's output, in the one range that integer runtimes give it."""

    def _observe(self, x: Tensor) -> Tensor:
        return (Range(1 / 256, 0).round(x).sum(dim=-1) - 1).abs().flatten().nan_to_num()

    def _choose(self, seen: Tensor) -> Range:
        bits = 16 if seen.mean() > _LOST_PROBABILITY else 8
        return Range(2.0**-bits, 0, bits)


def row_steps(weight: Tensor) -> Tensor:
    """One step for each output channel, in the weight's rank."""
    largest = weight.detach().abs().amax(dim=tuple(range(1, weight.dim())), keepdim=True)
    return (largest / WEIGHT_LIMIT).clamp(min=_SMALLEST_STEP)


def range_of(constant: Tensor) -> Range:
    low, high = constant.detach().aminmax()
    return Range.between(max(float(low), -MASK_DEPTH if low <= _MASKED else _MASKED), float(high))


# The graph calls these. Each stands for a DequantizeLinear in the exported file.


def rounded_rows(weight: Tensor) -> Tensor:
    steps, rounded = row_steps(weight), weight.clone()
    with torch.no_grad():
        rounded.div_(steps).round_().mul_(steps)
    return rounded


def rounded_constant(constant: Tensor) -> Tensor:
    grid = range_of(constant)
    return constant + (grid.round(constant.detach()) - constant.detach())


def stored(rounded: Tensor, step: float, zero: int, bits: int) -> Tensor:
    return rounded


def rescaled(x: Tensor, factor: Tensor | float) -> Tensor:
    """The same codes, read with another step. It costs nothing in integers."""
    return x * factor


def score_mask(allowed: Tensor) -> Tensor:
    return (allowed.float() - 1) * MASK_DEPTH
