"""dyt.probe: the curve of each norm, and its fit."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from dyt._core.fit import Curve
from dyt.common.modes import ignoring_default_device
from dyt.layer import DyT
from dyt.model.batches import Batch, Call, check_model, checked, few_examples, sent_to
from dyt.model.measuring import Reading
from dyt.model.norms import Norm, find_norms, normalised
from dyt.model.padding import RealTokens
from dyt.model.runner import Layer, Runner
from dyt.ops.formula import SQUASHES
from dyt.report.probe_results import ExtremeChannel, NormCurve, Probe, Sample, Saturation, SquashFit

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
    names = {m: name for name, m in model.named_modules() if isinstance(m, DyT)}
    readings: dict[nn.Module, Reading] = {layer: Reading(layer) for layer in names}
    layers: dict[nn.Module, Layer] = {module: each.norm for module, each in watchers.items()}
    runner = Runner(model, layers | {layer: layer for layer in names})
    if not runner.layers:
        raise ValueError(f"{type(model).__name__} has no LayerNorm or RMSNorm to probe, and no DyT")

    def see(batch: Batch, real: RealTokens, call: Call, x: Tensor) -> None:
        tokens = runner.tokens(call, x)
        rows = tokens.reshape(-1, tokens.shape[-1]).to("cpu", torch.float32).contiguous()
        flags = real(call, tuple(tokens.shape[:-1]))
        if not len(rows := rows if flags is None else rows[flags]):
            return
        if watcher := watchers.get(call[0]):
            places = torch.arange(len(rows)) if flags is None else flags.nonzero().flatten()
            watcher.add(rows, _labels(tokens, places, batch))
        else:
            readings[call[0]].add(rows)

    for batch in itertools.chain([first], remaining):
        runner.inspect(batch, functools.partial(see, batch, runner.real_tokens(batch)))

    seen = [watcher.result() for watcher in watchers.values() if watcher.tokens]
    dyts = [_saturation(name, readings[m]) for m, name in names.items() if readings[m].tokens]
    if not (seen or dyts):
        raise ValueError("no token reached a norm: the batches are all padding, or empty")
    fitted = {curve.name for curve in seen}
    skipped = {
        norm.name: norm.skip_reason or "no token reached it"
        for norm in norms
        if norm.name not in fitted
    }
    return Probe(seen, skipped, {layer.name: layer for layer in dyts})


def _saturation(name: str, x: Reading) -> Saturation:
    if not x.is_finite:
        raise ValueError(f"the input of {name} has a NaN or an infinity; check the batches")
    return Saturation(name, x.alpha, x.tokens, x.std, x.saturated, x.peak)


def _labels(tokens: Tensor, places: Tensor, batch: Batch) -> Tensor:
    """For the tokens at these places: each one's id, or -1, beside its position."""
    ids, count = batch.get("input_ids"), tokens.shape[:-1].numel()
    if isinstance(ids, Tensor) and ids.numel() == count and len(tokens) in (len(ids), count):
        return torch.stack([ids.cpu().flatten()[places].long(), places % ids.shape[-1]], dim=1)
    return torch.stack([torch.full_like(places, -1), places % max(count // len(tokens), 1)], dim=1)


class _Watcher:
    def __init__(self, norm: Norm) -> None:
        self.norm = norm
        self.tokens = 0
        self._curve = Curve(norm.kind == "layernorm", math.prod(norm.normalized_shape), norm.eps)
        # Norms that see the same tokens draw the same keys, and so show the same tokens.
        self._random = torch.Generator().manual_seed(0)
        self._rows = torch.empty(0, 0)
        self._keys = torch.empty(0)
        self._labels = torch.empty(0, 2, dtype=torch.long)

    def add(self, rows: Tensor, labels: Tensor) -> None:
        try:
            self._curve.add(rows)
        except ValueError:
            raise ValueError(
                f"the input of {self.norm.name} has a NaN, an infinity or a value past 1e30; check "
                "the batches, and run the model in float32 if it overflows in half precision"
            ) from None
        self.tokens += len(rows)
        self._keep_sample(rows, labels)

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
                y=normalised(norm, self._rows),
                token_ids=[None if token < 0 else token for token in ids],
                positions=positions,
            ),
        )


def _chosen(rows: Tensor, keys: Tensor) -> Tensor:
    """The index of the row with the largest value, then those of the smallest keys."""
    largest = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).argmax()
    order = keys.argsort()[:_SAMPLE_TOKENS]
    return torch.cat([largest[None], order[order != largest]])[:_SAMPLE_TOKENS]
