"""Rewires a few neurons of a gated block to measure the error of the DyT's slope, and correct it.

Write y for the DyT's output, t for the tanh at the token's offset, z for the principal coordinates
and s for their spreads. The first-order terms cancel in

    S = sum of s^2 (y - y_reference) - (y_compensator - y_reference) / compensator,

which leaves the tanh's curvature: S = -gain t (1 - t^2) alpha^2 |z|^2. A gated neuron multiplies S
by gain (1 - t), which is linear in y_reference, and that is nearly the square of the slope's error.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dyt._core import carrier
from dyt.post_training.carrier.basis import COMPENSATOR, COPY, TOP, Basis
from dyt.post_training.carrier.streams import Stream, Writer
from dyt.surgery.carried import REFERENCE

NEURONS = TOP + 2
_NARROWEST = 64
# SiLU and GELU are x for a large gate, and x / 2 for a small one.
_LARGE, _SMALL = 1e4, 1e-4


def has_room(stream: Stream) -> bool:
    """Whether the stream has gated blocks, and is wide enough to spare the channels and neurons."""
    sizes = [w.linear.matrix.shape[1] for stage in stream.stages for w in stage.writers if w.gate]
    return bool(sizes) and min(stream.width, *sizes) >= _NARROWEST


def choose_neurons(writer: Writer, basis: Basis) -> Tensor:
    """Frees the least used neurons, and puts what they wrote on average into the bias."""
    mean, variance = basis.neurons[writer]
    matrix = writer.linear.matrix
    written = (basis.decode.to(matrix) @ matrix).square().sum(dim=0)
    chosen = (variance * written).topk(NEURONS, largest=False).indices
    writer.linear.offsets.add_(matrix[:, chosen] @ mean[chosen].to(matrix))
    matrix[:, chosen] = 0
    return chosen


def wire(
    writer: Writer, neurons: Tensor, basis: Basis, layer: carrier.Layer, settings: carrier.Settings
) -> None:
    """All but the last neuron then sum to the error's square. The last gives alpha * offset."""
    assert writer.gate is not None
    assert basis.spreads is not None
    spreads, width, t = basis.spreads, len(basis.direction), math.tanh(layer.shift)
    # Each has a column for each channel, and one for the bias.
    gate, up = spreads.new_zeros(2, NEURONS, width + 1)

    top = torch.arange(TOP)
    up[top, top], up[top, REFERENCE - 1] = spreads[:TOP], -spreads[:TOP]
    gate[:TOP] = _SMALL * up[:TOP]
    up[:TOP] *= 2 / (_SMALL * width)

    unit = (1 + t) / (t * width) * layer.gain * (1 - t) / _LARGE
    up[TOP, TOP : REFERENCE - 1] = -unit * spreads[TOP:] ** 2
    up[TOP, COMPENSATOR - 1] = unit / settings.compensator
    up[TOP, REFERENCE - 1] = -up[TOP].sum()
    gate[TOP, REFERENCE - 1], gate[TOP, -1] = -_LARGE / (layer.gain * (1 - t)), _LARGE

    gate[-1, -1] = _LARGE
    up[-1, COPY - 1] = 1 / (_LARGE * layer.gain * (1 - t * t) * settings.copy)

    for linear, rows in ((writer.gate.gate, gate), (writer.gate.up, up)):
        linear.matrix[neurons] = rows[:, :-1].to(linear.matrix)
        linear.offsets[neurons] = rows[:, -1].to(linear.matrix)


def correction(layer: carrier.Layer, following: carrier.Layer) -> Tensor:
    """What each of the neurons adds to the offset, on the way to a layer with another alpha."""
    pull = 1 / (4 * math.tanh(layer.shift) * following.alpha)
    return torch.tensor([pull] * (NEURONS - 1) + [1 / following.alpha - 1 / layer.alpha])
