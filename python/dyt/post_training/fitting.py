"""Fits the DyTs in order of execution, each on what the DyTs before it give."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dyt import functional
from dyt.analysis.batches import Batch, Call, device_of, looking, run_watched, watching
from dyt.analysis.norms import Norm
from dyt.analysis.padding import Padding
from dyt.analysis.snapshot import Snapshot
from dyt.common.modes import undisturbed
from dyt.layer import DyT
from dyt.post_training import curves
from dyt.post_training.lockstep import Pass, Replay
from dyt.surgery.replacement import make_dyt

Norms = Mapping[nn.Module, Norm]
Layers = dict[nn.Module, DyT]
_Stop = tuple[Call, Tensor]
_Paused = Pass[_Stop] | Replay[_Stop]

# Tokens with this many times the usual sigma are left to saturate, and stay out of the fit.
_MASSIVE = 3
# A norm that runs again is fitted again when its tokens have grown by this much, and at the end.
_GROWTH = 1.25
# As in the core's fit: in square roots of the width, the most that a channel's bias may cancel.
_LARGEST_OFFSET = 4


@dataclass
class Route:
    """What the original does on one batch: its calls of norms, in order."""

    batch: Batch
    glimpses: dict[Call, Tensor]  # a few values of the input
    real: dict[Call, Tensor | None]  # None if no token is padding


def follow(model: nn.Module, batch: Batch, norms: Norms, padding: Padding) -> Route:
    route, real = Route(batch, {}, {}), padding.of(batch)

    def see(call: Call, x: Tensor) -> None:
        route.real[call] = real(call, tuple(curves.tokens_of(norms[call[0]], x).shape[:-1]))
        route.glimpses[call] = _glimpse(x)

    with looking(model), watching(norms, see):
        run_watched(model, batch)
    return route


def _glimpse(x: Tensor) -> Tensor:
    return x.flatten()[:: x.numel() // 257 * 2 + 1].float().clone()


def substituting(layers: Layers) -> Callable[[Call, Tensor, Tensor], Tensor]:
    """For `watching`: the model computes as if these layers were in it."""
    return lambda call, x, y: layers[call[0]](x) if call[0] in layers else y


def fit_layers(
    model: nn.Module,
    routes: list[Route],
    norms: Norms,
    new_fit: Callable[[Norm], Fit],
    progress: Callable[[int], None],
) -> Layers:
    """Runs each batch twice, side by side: through the norms, and through the DyTs so far."""
    snapshot = Snapshot(model)
    paused = functools.partial(Pass, device=device_of(model), context=snapshot.watching_writes)
    try:
        with undisturbed(model):
            return _fit_in_order(model, routes, norms, new_fit, progress, paused)
    except _Mixed:
        pass
    finally:
        snapshot.restore()
    replayed = functools.partial(Replay, context=lambda: looking(model))
    return _fit_in_order(model, routes, norms, new_fit, progress, replayed)


class _Mixed(Exception):
    """Paused passes have disturbed each other, as through a tensor that is kept on a module."""


def _fit_in_order(
    model: nn.Module,
    routes: list[Route],
    norms: Norms,
    new_fit: Callable[[Norm], Fit],
    progress: Callable[[int], None],
    new_pass: Callable[..., _Paused],
) -> Layers:
    layers: Layers = {}
    fits: dict[nn.Module, Fit] = {}
    to_come = collections.Counter(call for route in routes for call in route.real)

    def forward(batch: Batch, used: Layers, pause: Callable[[_Stop], None]) -> None:
        with watching(norms, lambda call, x: pause((call, x)), substituting(used)):
            run_watched(model, batch)

    originals = [new_pass(functools.partial(forward, route.batch, {})) for route in routes]
    converted = [new_pass(functools.partial(forward, route.batch, layers)) for route in routes]
    ahead = [dict(route.glimpses) for route in routes]
    with contextlib.ExitStack() as cleanup:
        for each in (*originals, *converted):
            cleanup.callback(each.close)
            _advance(each)
        while waiting := collections.Counter(each.stop[0] for each in converted if each.stop):
            # Where batches take different branches, wait until they have all come to a norm.
            call = min(waiting, key=lambda call: to_come[call] - waiting[call])
            module, norm = call[0], norms[call[0]]
            here = [i for i, each in enumerate(converted) if each.stop and each.stop[0] == call]
            fit = fits[module] = fits.get(module) or new_fit(norm)
            for i in here:
                theirs = _original_input(originals[i], call, ahead[i])
                stop = converted[i].stop
                assert stop is not None
                fit.add(stop[1], theirs, routes[i].real.get(call))
                to_come[call] -= theirs is not None
            is_last = to_come[call] <= 0 and to_come[module, call[1] + 1] <= 0
            if fit.tokens > max(1, fit.fitted_on * (1 if is_last else _GROWTH)):
                layers[module] = fit.layer()
                progress(len(layers))
            if is_last and module in layers:
                fits.pop(module)
            for i in here:  # The original goes first, so that it is the one that is disturbed.
                if (stop := originals[i].stop) and stop[0] == call:
                    _advance(originals[i])
            for i in here:
                _advance(converted[i])
    return layers | {
        m: fit.layer() for m, fit in fits.items() if fit.tokens > max(1, fit.fitted_on)
    }


def _advance(paused: _Paused) -> None:
    try:
        paused.advance()
    except Exception as error:  # Each batch has run well alone.
        if isinstance(paused, Pass):
            raise _Mixed from error
        raise


def _original_input(original: _Paused, call: Call, ahead: dict[Call, Tensor]) -> Tensor | None:
    """None if the two passes have parted, as when a router chose another expert."""
    while call in ahead and original.stop:
        at, x = original.stop
        expected, found = ahead.pop(at, None), _glimpse(x)
        is_same = expected is not None and expected.shape == found.shape
        if isinstance(original, Pass) and not (
            is_same
            and expected is not None
            and found.allclose(expected, 1e-3, 1e-5, equal_nan=True)
        ):
            raise _Mixed
        if at == call:
            return x
        _advance(original)
    if call in ahead and isinstance(original, Pass):
        raise _Mixed
    return None


class Fit:
    """Gives each channel the mean and the variance of the norm's output."""

    def __init__(self, norm: Norm, squash: str) -> None:
        self._norm, self._squash = norm, squash
        self._curve = curves.new_curve(norm, _MASSIVE)
        self.tokens = self.fitted_on = 0

    def add(self, x: Tensor, original: Tensor | None, real: Tensor | None) -> None:
        """Only the original's tokens are known to be real, so they stand in for any others."""
        if original is not None:
            x = x if x.shape == original.shape else original
            rows, theirs = (curves.real_rows(self._norm, t, real) for t in (x, original))
            if len(rows):
                self._add(rows, theirs)
                self.tokens += len(rows)

    def _add(self, rows: Tensor, original: Tensor) -> None:
        curves.add(self._curve, self._norm, rows, original)

    def layer(self) -> DyT:
        norm, fit, self.fitted_on = (
            self._norm,
            self._curve.fit_layer(self._squash, True),
            self.tokens,
        )
        weight, bias = self._line(fit.alpha, torch.tensor(fit.weight), torch.tensor(fit.bias))
        # The fit needs a weight and a bias, also where the norm had none.
        layer = make_dyt(norm, alpha=fit.alpha, squash=self._squash, bias=True)
        assert layer.weight is not None
        assert layer.bias is not None
        with torch.no_grad():
            gain = layer.weight.float()
            layer.bias.copy_(gain * bias.to(gain).view_as(gain) + layer.bias)
            layer.weight.copy_(gain * weight.to(gain).view_as(gain))
        if not all(parameter.isfinite().all() for parameter in layer.parameters()):
            raise ValueError(f"the fit of {norm.name} overflows {norm.dtype}; calibrate in float32")
        return layer

    def _line(self, alpha: float, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return weight, bias


class LeastSquaresFit(Fit):
    """Gives each channel only the variance that its input explains, over all tokens.

    Where most tokens are alike, as in the silence that fills Whisper's 30 seconds, the whole
    variance is too much: the few others come out several times too large.
    """

    def __init__(self, norm: Norm, squash: str) -> None:
        super().__init__(norm, squash)
        self._curve = curves.new_curve(norm)
        self._rows: list[tuple[Tensor, Tensor]] = []

    def _add(self, rows: Tensor, original: Tensor) -> None:
        super()._add(rows, original)
        self._rows.append((rows.clone(), curves.normalised(self._norm, original)))

    def _line(self, alpha: float, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        x, y = map(torch.cat, zip(*self._rows, strict=True))
        t = functional.dyt(x, torch.tensor([alpha]), squash=self._squash)
        spread, mean = torch.var_mean(t, dim=0, correction=0)
        weight = ((t - mean) * y).mean(dim=0) / (spread + 1e-12)
        largest = _LARGEST_OFFSET * x.shape[1] ** 0.5 / mean.abs()
        weight = weight.clamp(-largest, largest)
        return weight, y.mean(dim=0) - weight * mean
