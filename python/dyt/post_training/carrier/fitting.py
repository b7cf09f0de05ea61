"""Fits each DyT, and what each layer adds to the offset, in order of execution."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt._core import carrier
from dyt.post_training.carrier import meter, spares
from dyt.post_training.carrier.basis import Basis
from dyt.post_training.carrier.passes import Passes, Sample, Stop
from dyt.post_training.carrier.regression import Regression
from dyt.post_training.carrier.streams import Stage, Stream, Writer
from dyt.surgery.carried import AIM, REFERENCE

_CONTEXTS = 128
_MASSIVE = 4  # times the usual sigma


class Fit:
    def __init__(
        self, model: nn.Module, stream: Stream, basis: Basis, settings: carrier.Settings
    ) -> None:
        self._model, self._stream, self._basis, self._settings = model, stream, basis, settings
        self._gram = (basis.decode.T @ basis.decode).float()
        self._direction = basis.direction.float()
        self._random = torch.Generator().manual_seed(0)
        self._neurons = {writer: spares.free_neurons(writer, basis) for writer in basis.neurons}

    def run(self, samples: Sequence[Sample], usual: int) -> Iterator[Stage]:
        """Yields each stage once its DyTs are set. The first `usual` samples give the medians."""
        first, *others = self._stream.stages
        with Passes(self._model, self._stream, samples[:usual]).stages() as stages:
            stops = next(stages)
            layer = self._make_layer(first, stops, None)
            self._fit_tables(first.writers, stops, layer)
        self._set(first, layer)
        yield first
        with Passes(self._model, self._stream, samples, skips_kept=True).stages() as stages:
            self._disturb(next(stages), layer)
            for stage in others:
                if stage.is_kept:
                    layer = self._aim_kept_norm(stage, layer)
                    continue
                stops = next(stages)
                previous, layer = layer, self._make_layer(stage, stops[:usual], layer)
                self._fit_writers(stage.writers, stops, previous, layer)
                self._disturb(stops, layer)
                self._set(stage, layer)
                yield stage

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each token's offset, signal and sigma, and the probe that gives its slope."""
        offset = rows[:, REFERENCE] if self._settings.copy else rows.mean(dim=1)
        signal = torch.addr(rows, offset, self._direction, alpha=-1)
        probe = signal @ self._gram
        square = torch.linalg.vecdot(signal, probe)
        return offset, signal, self._sigma(square), probe.div_(square[:, None])

    def _sigma(self, square: Tensor) -> Tensor:
        return (square.clamp(min=0) / self._stream.width + self._stream.norms[0].eps).sqrt()

    def _make_layer(
        self, stage: Stage, stops: list[Stop], previous: carrier.Layer | None
    ) -> carrier.Layer:
        _, signal, sigmas, _ = self._split(torch.cat([stop.rows() for stop in stops]))
        sigma = float(sigmas.median())
        if not self._settings.copy:
            spread = float(signal.square().mean(dim=1).median().sqrt())
        elif previous and not any(writer.block for writer in stage.writers):
            # Only a gated block can rescale the offset for another alpha.
            spread = 1 / (self._settings.flatness * previous.alpha)
        else:
            later = self._stream.stages[self._stream.stages.index(stage) :][:2]
            spread = max(self._basis.sigmas[each] for each in later)
        return carrier.Layer(self._settings, spread, sigma)

    def _aim_kept_norm(self, stage: Stage, previous: carrier.Layer) -> carrier.Layer:
        """It sets the offset as for a DyT whose alpha suits the stage after it."""
        stages, sigmas = self._stream.stages, self._basis.sigmas
        place = stages.index(stage)
        growth = sigmas[stages[place : place + 2][-1]] / sigmas[stages[place - 1]]
        spread = growth / (self._settings.flatness * previous.alpha)
        layer = carrier.Layer(self._settings, spread, sigmas[stage])
        aim = self._model.get_buffer(f"{stage.norms[0].name}.{AIM}")
        aim.copy_(aim.new_tensor([layer.alpha, layer.gain, layer.shift]))
        return layer

    def _set(self, stage: Stage, layer: carrier.Layer) -> None:
        for norm in stage.norms:
            dyt: Any = self._model.get_submodule(norm.name)
            dyt.start_at(layer.alpha, layer.gain)
            dyt.bias.fill_(-layer.gain * math.tanh(layer.shift))
            for writer, neurons in self._neurons.items():
                if writer.block and writer.block.norm is norm.module:
                    if self._settings.copy:
                        meter.wire(writer, neurons, self._basis, layer, self._settings)
                    else:
                        spares.wire(writer, neurons, layer)

    def _fit_tables(self, tables: list[Writer], stops: list[Stop], layer: carrier.Layer) -> None:
        """Each row gets the offset that is missing on average beside rows of the other tables."""
        seen = {table: torch.cat([s.inputs[table].flatten() for s in stops]) for table in tables}
        count = _CONTEXTS if len(tables) > 1 else 1
        for table in tables:
            others = self._gram.new_zeros(count, self._stream.width)
            for other in (other for other in tables if other is not table):
                picks = torch.randint(len(seen[other]), (count,), generator=self._random)
                others += other.term.factor * other.linear.matrix.T[seen[other][picks]]
            given = self._split(others)[0].mean()
            for rows in table.linear.matrix.T.split(4096):
                ours = table.term.factor * rows.float()
                mapped = ours @ self._gram
                square = torch.linalg.vecdot(mapped, ours)[:, None] + 2 * mapped @ others.T
                square += torch.linalg.vecdot(others @ self._gram, others)
                offsets = self._sigma(square).double().cpu()
                layer.to_offsets(offsets)
                missing = offsets.mean(dim=1).to(ours) - given
                rows += torch.outer(missing / table.term.factor, self._direction)

    def _fit_writers(
        self, writers: list[Writer], stops: list[Stop], before: carrier.Layer, layer: carrier.Layer
    ) -> None:
        """A ridge regression from the writers' inputs to the offset that is still missing.

        Attention does not see the offset, but the next alpha multiplies it. So alpha is fitted too,
        and decides how much of a token's old scale carries over.
        """
        sizes = [writer.linear.matrix.shape[1] for writer in writers]
        prior = self._gram.new_zeros(sum(sizes))
        seeing = next((writer for writer in writers if writer in self._neurons), None)
        if seeing and self._settings.copy:
            part = prior.split(sizes)[writers.index(seeing)]
            part[self._neurons[seeing]] = meter.correction(before, layer).to(prior)
        # Attention cannot tell a token with massive activations from those that attend to it.
        is_blind = not self._settings.copy and sum(sizes) <= self._stream.width
        massive = _MASSIVE * math.cosh(layer.shift) ** 2 / (layer.alpha * layer.gain)
        regression = Regression(prior)
        for stop in stops:
            offset, signal, sigma, probe = self._split(stop.rows())
            needed = layer.token_offsets(signal.cpu(), probe.cpu(), sigma.double().cpu())
            trust = stop.trust * (massive / sigma).clamp(min=float(not is_blind), max=1)
            missing = offset.new_tensor(needed) - offset
            regression.add(stop.features(writers)[stop.real], offset, missing, trust)
        solution = regression.solve(self._settings.ridge)
        alpha, slope = layer.alpha, layer.alpha * layer.gain
        layer.stretch(self._settings, 1 if seeing and self._settings.copy else 1 + solution.share)
        weights = solution.weights(layer.alpha / alpha - 1) * (alpha / layer.alpha)
        row, constant = weights[:-1], weights[-1]
        constant += _offset_to_divide(layer, math.log(layer.alpha * layer.gain / slope))  # rounding
        for stop in stops:
            self._add_offsets(stop, stop.features(writers) @ row + constant)
        for writer, part in zip(writers, row.split(sizes), strict=True):
            writer.linear.matrix.add_(torch.outer(self._direction, part / writer.term.factor))
        writers[0].linear.offsets.add_(self._direction * constant / writers[0].term.factor)

    def _disturb(self, stops: list[Stop], layer: carrier.Layer) -> None:
        """From wrong slopes on half the batches, the next layer learns to pull them back."""
        spread = _offset_to_divide(layer, self._settings.noise)
        for stop in stops[1::2] if spread else ():
            noise = torch.randn(stop.stream.shape[:-1], generator=self._random)
            self._add_offsets(stop, spread * noise.to(self._direction))

    def _add_offsets(self, stop: Stop, offsets: Tensor) -> None:
        stop.stream.add_(offsets.view(*stop.stream.shape[:-1], 1) * self._direction)


def _offset_to_divide(layer: carrier.Layer, logarithm: float) -> float:
    """The offset that divides a usual token's slope by a factor with this small logarithm."""
    return logarithm / (2 * math.tanh(layer.shift) * layer.alpha)
