"""Chooses the basis in which a stream leaves room for the offset, and has no outlying channel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from dyt._core import carrier
from dyt.post_training.carrier.passes import Passes, Sample, Stop
from dyt.post_training.carrier.streams import Stage, Stream, Writer, refuse
from dyt.surgery.carried import REFERENCE

# The measuring form's other spare channels.
COMPENSATOR, COPY = REFERENCE + 1, REFERENCE + 2
# Its largest directions, which come first, are squared one by one.
TOP = carrier.SPARE_NEURONS - 2


@dataclass
class Basis:
    """The new stream is encode @ x + offset * direction, and decode gives x back. All float64."""

    encode: Tensor
    decode: Tensor
    direction: Tensor
    spreads: Tensor | None = None  # of each principal direction, in the measuring form
    sigmas: dict[Stage, float] = field(default_factory=dict)  # the median at each
    # The mean and the variance of each feed-forward block's neurons.
    neurons: dict[Writer, tuple[Tensor, Tensor]] = field(default_factory=dict)


def choose_basis(
    model: nn.Module, stream: Stream, samples: Sequence[Sample], settings: carrier.Settings
) -> Basis:
    moment, sigmas, neurons = torch.zeros(()), {}, {}
    for stage, x, sigma, stops in _observe(model, stream, samples):
        sigmas[stage] = float(sigma.median())
        for writer in [writer for writer in stage.writers if writer.block][:1]:
            neurons[writer] = _mean_and_variance(writer, stops)
        moment = moment + (x.T @ x).double() / (len(x) * sigmas[stage] ** 2 * len(stream.stages))
    if not moment.isfinite().all():
        refuse("its activations are NaN or infinite on these batches")
    # A centred stream leaves the all-ones direction unused, which must go even if others are too.
    eigenvalues, directions = torch.linalg.eigh(moment - float(stream.is_centred))
    eigenvalues, directions = eigenvalues.flip(0), directions.flip(1)
    if not settings.copy:
        basis = _plain_basis(eigenvalues[:-1], directions[:, :-1])
        return replace(basis, sigmas=sigmas, neurons=neurons)

    directions = directions[:, :REFERENCE]
    fourth, second = torch.zeros(()), torch.zeros(())
    for stage, x, sigma, _ in _observe(model, stream, samples):
        squares = (x @ directions.float() / sigma[:, None]).double().square()
        fourth = fourth + (squares * sigma[:, None] / sigmas[stage]).square().mean(dim=0)
        second = second + squares.mean(dim=0)
    spreads = (fourth / second).nan_to_num().sqrt()
    spreads, order = spreads.clamp(min=spreads.median() / 4).sort(descending=True)
    settings.balance(spreads[TOP:].tolist())
    basis = _measuring_basis(spreads, directions[:, order], settings)
    return replace(basis, sigmas=sigmas, neurons=neurons)


def _mean_and_variance(writer: Writer, stops: list[Stop]) -> tuple[Tensor, Tensor]:
    parts = [(stop.trust.square(), stop.features([writer])[stop.real]) for stop in stops]
    total = torch.cat([weights for weights, _ in parts]).sum()
    mean = torch.stack([weights @ x for weights, x in parts]).sum(dim=0) / total
    squares = torch.stack([weights @ (x - mean).square() for weights, x in parts])
    return mean, squares.sum(dim=0) / total


def _observe(
    model: nn.Module, stream: Stream, samples: Sequence[Sample]
) -> Iterator[tuple[Stage, Tensor, Tensor, list[Stop]]]:
    """At each stage, the tokens as the norm sees them, and their sigmas."""
    with Passes(model, stream, samples).stages() as stages:
        for stage, stops in zip(stream.stages, stages, strict=True):
            x = torch.cat([stop.rows() for stop in stops])
            if len(x) < 2:
                refuse(f"{stage.norms[0].name} saw {len(x)} tokens that are not padding")
            x = x - x.mean(dim=1, keepdim=True) if stream.is_centred else x
            yield stage, x, (x.square().mean(dim=1) + stage.norms[0].eps).sqrt(), stops


def _plain_basis(eigenvalues: Tensor, directions: Tensor) -> Basis:
    """Shrinks the large directions, then spreads every direction over all the channels."""
    width = len(directions)
    scales = eigenvalues.new_tensor(carrier.scales(eigenvalues.tolist()))
    seeds = torch.randn(width, width, generator=torch.Generator().manual_seed(0)).to(directions)
    seeds[:, 0] = 1  # the offset's
    seeds[:, 1] = 1 - 2 * (torch.arange(width) % 2)  # the largest direction's: no entry stands out
    rotation = torch.linalg.qr(seeds).Q[:, 1:]
    return Basis(
        rotation * scales @ directions.T, directions / scales @ rotation.T, seeds.new_ones(width)
    )


def _measuring_basis(spreads: Tensor, directions: Tensor, settings: carrier.Settings) -> Basis:
    """A channel for each principal direction, so that the tanh squares each apart."""
    width = len(directions)
    encode, decode = directions.new_zeros(2, width, width)
    encode[:REFERENCE] = (directions / spreads).T
    encode[COMPENSATOR] = settings.compensator * directions[:, TOP:] @ spreads[TOP:]
    decode[:, :REFERENCE] = directions * spreads
    decode[:, REFERENCE] = -directions @ spreads
    direction = directions.new_ones(width)
    direction[COPY] = settings.copy
    return Basis(encode, decode, direction, spreads)
