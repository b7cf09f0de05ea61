"""dyt.probe: the curve of each norm, and its fit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dyt.common.modes import ignoring_default_device
from dyt.layer import DyT
from dyt.model.batches import (
    Batch,
    Call,
    check_model,
    checked,
    few_examples,
    inspecting,
    run_watched,
    sent_to,
    token_rows,
    watching,
)
from dyt.model.norms import Norm, find_norms
from dyt.model.padding import Layer, Padding, RealTokens
from dyt.ops.formula import SQUASHES
from dyt.report.probe_results import ExtremeChannel, NormCurve, Probe, Sample, SquashFit
from dyt.trained import curves
from dyt.trained.saturation import SaturationMeter

_SAMPLE_TOKENS = 48
_EXTREME_CHANNELS = 5


@ignoring_default_device()
def probe(model: nn.Module, batches: Iterable[Batch]) -> Probe:
    """Measures each LayerNorm's and RMSNorm's output against its input, and fits every squash.

    The model is left as it was. It runs in eval mode, once on each batch, and memory does not grow
    with the number of batches. Padding is left out where a batch has a mask. Of a converted model
    it measures how saturated each DyT is.

    Args:
        model: Any module.
        batches: Dicts of keyword arguments for the model.

    Returns:
        Each norm's curve, in order of execution and by name. It prints as a table. A curve has
        `alpha`, `inverse_std`, `line_error`, `sigma`, `extreme_channels`, and `fits` by squash,
        each with `alpha`, `gain`, `offset`, `error`, `saturated` and `bend`. The attribute `dyts`
        has each DyT by name: its `alpha`, its input's `std`, the share of that input that is
        `saturated` (`abs(alpha * x + shift) > 2`), and the `peak` of that value. `to_dict()` gives
        the JSON.

    Raises:
        TypeError: `batches` does not give dicts.
        ValueError: The model has no such norm and no DyT, or a layer's input is not finite.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        >>> dyt.probe(model, [{"src": torch.randn(4, 8, 16)}])["norm1"].tokens
        32
    """
    check_model(model)
    remaining = checked(batches)
    first = next(remaining)
    norms = find_norms(model, sent_to(model, few_examples(first, torch.arange(1))))
    watchers = {norm.module: _Watcher(norm) for norm in norms if norm.can_be_fitted}
    layers: dict[nn.Module, Layer] = {module: each.norm for module, each in watchers.items()}
    meters: dict[nn.Module, SaturationMeter] = {}
    for name, module in model.named_modules():
        if isinstance(module, DyT):
            layers[module], meters[module] = module, SaturationMeter(name, module)
    if not layers:
        raise ValueError(f"{type(model).__name__} has no LayerNorm or RMSNorm to probe, and no DyT")

    def see(batch: Batch, real: RealTokens, call: Call, x: Tensor) -> None:
        layer = layers[call[0]]
        if watcher := watchers.get(call[0]):
            watcher.see(x, real(call, tuple(curves.tokens_of(watcher.norm, x).shape[:-1])), batch)
        else:
            tokens = token_rows(x, layer.normalized_shape, layer.channels_first)
            meters[call[0]].see(tokens, real(call, tuple(tokens.shape[:-1])))

    padding = Padding(model, layers)
    for batch in itertools.chain([first], remaining):
        with inspecting(model), watching(layers, functools.partial(see, batch, padding.of(batch))):
            run_watched(model, batch)

    seen = [watcher.result() for watcher in watchers.values() if watcher.tokens]
    dyts = [meter.result() for meter in meters.values() if meter.tokens]
    if not (seen or dyts):
        raise ValueError("no token reached a norm: the batches are all padding, or empty")
    names = {curve.name for curve in seen}
    skipped = {
        norm.name: norm.skip_reason or "no token reached it"
        for norm in norms
        if norm.name not in names
    }
    return Probe(seen, skipped, {layer.name: layer for layer in dyts})


class _Watcher:
    def __init__(self, norm: Norm) -> None:
        self.norm = norm
        self.tokens = 0
        self._curve = curves.new_curve(norm)
        # Norms that see the same tokens draw the same keys, and so show the same tokens.
        self._random = torch.Generator().manual_seed(0)
        self._rows = torch.empty(0, 0)
        self._keys = torch.empty(0)
        self._labels = torch.empty(0, 2, dtype=torch.long)

    def see(self, x: Tensor, real: Tensor | None, batch: Batch) -> None:
        rows = curves.real_rows(self.norm, x, real)
        places = torch.arange(len(rows)) if real is None else real.nonzero().flatten()
        if len(rows):
            curves.add(self._curve, self.norm, rows)
            self.tokens += len(rows)
            self._keep_sample(rows, self._label(x, places, batch))

    def _label(self, x: Tensor, places: Tensor, batch: Batch) -> Tensor:
        """Each token's id, or -1, beside its position."""
        ids = batch.get("input_ids")
        count = x.numel() // torch.Size(self.norm.normalized_shape).numel()
        if isinstance(ids, Tensor) and ids.numel() == count and len(x) in (len(ids), count):
            return torch.stack([ids.cpu().flatten()[places].long(), places % ids.shape[-1]], dim=1)
        return torch.stack([torch.full_like(places, -1), places % max(count // len(x), 1)], dim=1)

    def _keep_sample(self, rows: Tensor, labels: Tensor) -> None:
        """Reservoir sampling: each token draws a key, and the smallest keys stay."""
        keys = torch.rand(len(rows), generator=self._random)
        new = _chosen(rows, keys)
        rows = torch.cat([self._rows.view(-1, rows.shape[1]), rows[new]])
        keys, labels = torch.cat([self._keys, keys[new]]), torch.cat([self._labels, labels[new]])
        kept = _chosen(rows, keys)
        self._rows, self._keys, self._labels = rows[kept], keys[kept], labels[kept]

    def result(self) -> NormCurve:
        norm, summary, sizes = self.norm, self._curve.summary(), self._curve.channels()
        peaks, rms = sizes.peak, sizes.rms
        extreme = sorted(range(len(peaks)), key=lambda c: -peaks[c])[:_EXTREME_CHANNELS]
        shapes = {squash: self._curve.fit_shape(squash) for squash in SQUASHES}
        ids, positions = self._labels.T.tolist()
        return NormCurve(
            name=norm.name,
            kind=norm.kind,
            role=norm.role,
            width=len(peaks),
            tokens=summary.tokens,
            std=summary.std,
            line_slope=summary.line_slope,
            line_offset=summary.line_offset,
            line_error=summary.line_error,
            fits={
                squash: SquashFit(s.alpha, s.gain, s.offset, s.error, s.saturated, s.bend)
                for squash, s in shapes.items()
            },
            sigma={
                name: getattr(summary, f"sigma_{name}")
                for name in ("min", "p05", "median", "p95", "max")
            },
            extreme_channels=[ExtremeChannel(c, peaks[c], rms[c]) for c in extreme],
            sample=Sample(
                x=self._rows,
                y=curves.normalised(norm, self._rows),
                token_ids=[None if token < 0 else token for token in ids],
                positions=positions,
            ),
        )


def _chosen(rows: Tensor, keys: Tensor) -> Tensor:
    """The index of the row with the largest value, then those of the smallest keys."""
    largest = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).argmax()
    order = keys.argsort()[:_SAMPLE_TOKENS]
    return torch.cat([largest[None], order[order != largest]])[:_SAMPLE_TOKENS]
