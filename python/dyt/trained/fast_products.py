"""Matrix products and factorisations, on which a conversion spends most of its time."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.dtypes import HALF_DTYPES
from dyt.common.torch_internals import TorchDispatchMode

_aten = torch.ops.aten
_LINEAR = (_aten.linear.default, _aten.addmm.default, _aten.mm.default, _aten.matmul.default)
_OTHERS = (
    *(_aten.bmm.default, _aten.scaled_dot_product_attention.default),
    *(_aten.conv1d.default, _aten.conv2d.default, _aten.convolution.default),
)
# Below these, a call to oneDNN costs more than it saves.
_FEWEST_ROWS, _FEWEST_WEIGHTS = 64, 2**16
# On AMD's processors PyTorch's default, MKL, stops at AVX2. Up to there it is the faster one.
_PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_GRAM_BLOCK = 384  # Smaller ones skip more of the upper triangle, in slower products.


def fast_products(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Within it, large products go through `linear`, and those in 16 bits are summed in float32.

    16-bit hardware sums like that too, and many CPUs without it take 60 times as long.
    """
    pays = any(
        p.is_cpu and (p.dtype in HALF_DTYPES or (_PREFERS_ONEDNN and p.numel() >= _FEWEST_WEIGHTS))
        for p in model.parameters()
    )
    return _FastProducts() if pays else contextlib.nullcontext()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """By oneDNN where that is faster."""
    is_large = weight.numel() >= _FEWEST_WEIGHTS and x.shape[:-1].numel() >= _FEWEST_ROWS
    if is_large and x.is_cpu and x.dtype == torch.float32 and _PREFERS_ONEDNN:
        rows = x.reshape(-1, x.shape[-1]).to_mkldnn()
        result = _aten.mkldnn_linear(rows, weight.contiguous(), bias).to_dense()
        return result.view(*x.shape[:-1], -1)  # type: ignore[no-any-return]
    return nn.functional.linear(x, weight, bias)


class _FastProducts(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _LINEAR and func not in _OTHERS:
            return func(*args, **kwargs)
        wide, options = list(map(_wide, args)), {name: _wide(x) for name, x in kwargs.items()}
        if func is _aten.linear.default and wide[1].dim() == 2:
            result = linear(*wide, **options)
        elif func is _aten.addmm.default and wide[0].shape == wide[2].shape[1:] and not options:
            result = linear(wide[1], wide[2].T, wide[0])
        elif func in (_aten.mm.default, _aten.matmul.default) and wide[1].dim() == 2:
            result = linear(wide[0], wide[1].T)
        else:
            result = func(*wide, **options)
        return result.to(args[0].dtype)


def _wide(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in HALF_DTYPES else x


class Algebra:
    """That of src/convert/algebra.hpp, on views of the core's memory. Products run on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_in_place = device.type == "cpu" and not _PREFERS_ONEDNN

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
