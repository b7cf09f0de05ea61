"""The core's large products and factorisations, by PyTorch. See src/convert/algebra.hpp."""

from __future__ import annotations

import torch
from torch import Tensor

from dyt.trained.fast_products import PREFERS_ONEDNN, linear

_GRAM_BLOCK = 384  # Smaller ones skip more of the upper triangle, in slower products.


class Algebra:
    """Every tensor is a view of the core's memory. Products run on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_in_place = device.type == "cpu" and not PREFERS_ONEDNN

    def multiply(self, a: Tensor, b: Tensor, result: Tensor, adds: bool) -> None:
        if self._is_in_place:
            result.addmm_(a, b, beta=float(adds))
            return
        product = linear(a.to(self._device), b.T.to(self._device)).cpu()
        (result.add_ if adds else result.copy_)(product)

    def add_gram(self, x: Tensor, sums: Tensor) -> None:
        columns = x.T if self._is_in_place else x.to(self._device).T.contiguous()
        for start in range(0, len(columns), _GRAM_BLOCK):
            stop = start + _GRAM_BLOCK
            self.multiply(columns[start:stop], columns[:stop].T, sums[start:stop, :stop], True)

    def solve(self, a: Tensor, b: Tensor) -> bool:
        # LAPACK's matrices are column-major, so the transposes need no reordering.
        upper, failed = torch.linalg.cholesky_ex(a.T, upper=True)
        half = torch.linalg.solve_triangular(upper, b.T, upper=True, left=False)
        b.copy_(torch.linalg.solve_triangular(upper.T, half, upper=False, left=False).T)
        return not failed

    def eigen(self, a: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(a.double())
        a.copy_(vectors.T)
        return values.float()  # type: ignore[no-any-return]

    def orthonormalise(self, rows: Tensor) -> None:
        rows.copy_(torch.linalg.qr(rows.T.double()).Q.T)
