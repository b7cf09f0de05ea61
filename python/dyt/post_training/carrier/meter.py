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

NEURONS = carrier.SPARE_NEURONS
_NARROWEST = 64
# SiLU and GELU are x for a large gate, and x / 2 for a small one.
_LARGE, _SMALL = 1e4, 1e-4


def has_room(stream: Stream) -> bool:
    """Whether the stream has gated blocks, and is wide enough to spare the channels."""
    gated = [bool(w.block.up) for stage in stream.stages for w in stage.writers if w.block]
    return bool(gated) and all(gated) and stream.width >= _NARROWEST


def wire(
    writer: Writer, neurons: Tensor, basis: Basis, layer: carrier.Layer, settings: carrier.Settings
) -> None:
    """All but the last neuron then sum to the error's square. The last gives alpha * offset."""
    assert writer.block is not None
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

    for linear, rows in zip(writer.block.layers, (gate, up), strict=True):
        linear.matrix[neurons] = rows[:, :-1].to(linear.matrix)
        linear.offsets[neurons] = rows[:, -1].to(linear.matrix)


def correction(layer: carrier.Layer, following: carrier.Layer) -> Tensor:
    """What each of the neurons adds to the offset, on the way to a layer with another alpha."""
    pull = 1 / (4 * math.tanh(layer.shift) * following.alpha)
    return torch.tensor([pull] * (NEURONS - 1) + [1 / following.alpha - 1 / layer.alpha])
