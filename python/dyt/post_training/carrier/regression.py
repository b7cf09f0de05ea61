"""A ridge regression that takes its rows a batch at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dyt.post_training.carrier.streams import refuse

_BLOCK = 512
# The sums are made in float32, whose rounding must not outweigh the ridge on a huge feature.
_ROUNDING = 1e-5
# Each change of alpha uses up some of its slack, so it must be worth this share of the error.
_NEARLY_BEST = 0.03


class Solution(NamedTuple):
    """Fits target - share * offset, for any share. The last weight is the constant."""

    for_target: Tensor
    for_offset: Tensor
    share: float  # the nearest to 0 whose squared error is nearly the least

    def weights(self, share: float) -> Tensor:
        return self.for_target - share * self.for_offset


class Regression:
    """Predicts a target from features and the offset. The ridge pulls toward `prior`."""

    def __init__(self, prior: Tensor) -> None:
        self._prior = prior
        # Of the features, a constant, the offset and the target. Only the lower triangle is kept.
        self._sums = prior.new_zeros(len(prior) + 3, len(prior) + 3)

    def add(self, features: Tensor, offsets: Tensor, targets: Tensor, trust: Tensor) -> None:
        """Each row's error is multiplied by its `trust`."""
        last = torch.stack([torch.ones_like(offsets), offsets, targets - features @ self._prior], 1)
        columns = torch.cat([features.T, last.T]).mul_(trust)
        for start in range(0, len(columns), _BLOCK):
            stop = start + _BLOCK
            self._sums[start:stop, :stop] += columns[start:stop] @ columns[:stop].T

    def solve(self, ridge: float) -> Solution:
        """`ridge` is a share of the median diagonal entry."""
        gram, right = self._sums[:-2, :-2].double(), self._sums[-2:, :-2].T.double()
        diagonal = gram.diagonal()[:-1]
        usual = diagonal[diagonal > 0].median().nan_to_num(1)
        diagonal += ridge * usual + _ROUNDING * diagonal
        factor, failed = torch.linalg.cholesky_ex(gram)
        solution = torch.cholesky_solve(right, factor)
        if failed or not solution.isfinite().all():
            refuse("its activations are NaN, infinite or huge on these batches")
        # What the features leave unexplained of the offset's square, and of offset * target.
        square, product = (self._sums[-2:, -2] - solution[:, 0] @ right).tolist()
        share = 0.0
        if square > 0:
            least = float(self._sums[-1, -1] - solution[:, 1] @ right[:, 1]) - product**2 / square
            leeway = math.sqrt(_NEARLY_BEST * max(least, 0) / square)
            share = math.copysign(max(abs(product / square) - leeway, 0), product)
        for_offset, for_target = solution.T.to(self._prior)
        for_target[:-1] += self._prior
        return Solution(for_target, for_offset, share)
