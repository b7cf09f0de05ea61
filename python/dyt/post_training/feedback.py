"""Steadies a DyT that runs again on what it gave before, as in ALBERT.

Its gain compounds from call to call, so a fit to each call's input is not enough: a few percent too
much or too little decides the size of the output. So the gain is found with the layers in place.
"""

from __future__ import annotations

import copy
import math

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Call, looking, run_watched, watching
from dyt.analysis.norms import Norm
from dyt.layer import DyT
from dyt.post_training import curves
from dyt.post_training.fitting import Layers, Norms, Route, substituting
from dyt.surgery.replacement import make_dyt

_BATCHES = 2
_TOLERANCE = 0.05
# A curve that bends sooner pulls a wrong size back, as the norm did.
_BENDS = (1, 3, 8)
_HALVINGS = 7


def steadied(model: nn.Module, routes: list[Route], norms: Norms, layers: Layers) -> Layers:
    """Over all their calls together, the repeated layers give outputs of their norms' size."""
    repeated = {norm for route in routes for norm, count in route.real if count} & layers.keys()
    if not repeated:
        return layers
    routes = sorted(routes, key=lambda route: -sum(n in repeated for n, _ in route.real))[:_BATCHES]
    wanted = [_outputs(model, route, norms, {}, repeated) for route in routes]

    def size_and_error(tried: Layers) -> tuple[float, float]:
        sums = torch.zeros(3, dtype=torch.float64)
        for route, theirs in zip(routes, wanted, strict=True):
            for call, y in _outputs(model, route, norms, tried, repeated).items():
                if call in theirs and y.shape == theirs[call].shape:
                    sums += torch.stack(
                        [t.square().sum() for t in (y, y - theirs[call], theirs[call])]
                    )
        size, error = (sums[:2] / sums[2]).sqrt().nan_to_num(math.inf).tolist()
        return size, error

    def sized(start: Layers, bend: float) -> tuple[float, Layers]:
        low, high = -1.0, 2.0  # in octaves
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            tried = layers | {norm: _bent(start[norm], bend, 2**middle) for norm in repeated}
            size, error = size_and_error(tried)
            low, high = (middle, high) if size < 1 else (low, middle)
        return error + abs(size - 1), tried

    if abs(size_and_error(layers)[0] - 1) < _TOLERANCE:
        return layers
    even = {norm: _even(layers[norm], norms[norm]) for norm in repeated}
    found = (sized(start, bend) for start in (layers, even) for bend in _BENDS)
    return min(found, key=lambda pair: pair[0])[1]


@torch.no_grad()
def _even(fitted: DyT, norm: Norm) -> DyT:
    """With one gain for all channels, since their differences compound too."""
    layer = make_dyt(norm, alpha=float(fitted.alpha), squash=fitted.squash, bias=True)
    assert layer.weight is not None
    assert fitted.weight is not None
    layer.weight.mul_((fitted.weight / layer.weight).nanmedian().nan_to_num(1))
    return layer


@torch.no_grad()
def _bent(layer: DyT, bend: float, gain: float) -> DyT:
    layer = copy.deepcopy(layer)
    assert layer.weight is not None
    layer.alpha.mul_(bend)
    layer.weight.mul_(gain / bend)
    return layer


def _outputs(
    model: nn.Module, route: Route, norms: Norms, layers: Layers, recorded: set[nn.Module]
) -> dict[Call, Tensor]:
    outputs, substitute = {}, substituting(layers)

    def record(call: Call, x: Tensor, y: Tensor) -> Tensor:
        y, real = substitute(call, x, y), route.real.get(call)
        if call[0] in recorded:
            rows = curves.real_rows(norms[call[0]], y, None)
            outputs[call] = (
                rows[real] if real is not None and len(real) == len(rows) else rows.clone()
            )
        return y

    with looking(model), watching(norms, replace=record):
        run_watched(model, route.batch)
    return outputs
