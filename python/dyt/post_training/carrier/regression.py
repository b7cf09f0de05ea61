"""A ridge regression that takes its rows a batch at a time."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dyt.post_training.carrier.streams import refuse

_BLOCK = 512
# The sums are made in float32, whose rounding must not outweigh the ridge on a huge feature.
_ROUNDING = 1e-5


class Solution(NamedTuple):
    """Fits target - share * offset, for any share. The last weight is the constant."""

    for_target: Tensor
    for_offset: Tensor
    best_share: float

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
        square, product = self._sums[-2:, -2] - solution[:, 0] @ right
        for_offset, for_target = solution.T.to(self._prior)
        for_target[:-1] += self._prior
        return Solution(for_target, for_offset, float(product / square) if square > 0 else 0.0)
