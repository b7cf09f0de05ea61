"""Measures the activations at each norm or DyT: their size, saturation and growth of noise."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from dyt._core.activity import Activity
from dyt.common.dtypes import rounding_error
from dyt.common.modes import unfused
from dyt.common.tensors import local_shard, tensors_in
from dyt.common.torch_internals import BatchNorm
from dyt.layer import DyT
from dyt.model.batches import Call, token_rows
from dyt.model.runner import inspecting, tapping
from dyt.ops.formula import squash_input

Pass = tuple[Callable[..., object], Mapping[str, Any]]  # a model or its method, and the inputs

_LARGEST_SAMPLE = 1 << 16
# Past this share the layer passes little gradient. Healthy layers stay far below it.
COLLAPSED_SHARE = 0.5


def varies(inputs: Mapping[str, Any]) -> bool:
    """Whether the inputs hold real data, and not one constant such as zeros."""
    tensors = [t for t in tensors_in(inputs) if t.numel() and not t.is_meta and not t.is_nested]
    return bool(tensors) and len(max(tensors, key=Tensor.numel).nan_to_num().unique()) > 1


def sample_inputs(
    model: nn.Module, names: Iterable[str], forward: Callable[[], object], noise: float = 0
) -> dict[str, Tensor]:
    """A sample of each named layer's input, at its first call. `noise` disturbs their outputs."""
    layers = {model.get_submodule(name): name for name in names}
    samples: dict[str, Tensor] = {}
    random = torch.Generator().manual_seed(0)

    def see(call: Call, x: Tensor) -> None:
        if layers[call[0]] not in samples:
            samples[layers[call[0]]] = even_sample(x.detach().flatten())

    def disturb(_: Call, __: Tensor, y: Tensor) -> Tensor:
        return y + noise * y * torch.randn(y.shape[-1], generator=random, device="cpu").to(y)

    with unfused(), tapping(layers, see, disturb if noise else None):
        forward()
    return samples


def even_sample(x: Tensor) -> Tensor:
    """A float32 copy on the CPU of evenly spaced entries along the first axis."""
    step = max(math.ceil(x.numel() / _LARGEST_SAMPLE), 1)
    while math.gcd(step, max(len(x), 1)) > 1:  # or it would meet the same channels or positions
        step += 1
    return x[::step].to("cpu", torch.float32, copy=True)


def _samples_in_training(
    model: nn.Module, names: Collection[str], passes: Iterable[Pass], noise: float = 0
) -> dict[str, Tensor]:
    """Samples the layers' inputs in eval mode, but with BatchNorm on batch statistics.

    An untrained BatchNorm normalises only then.
    """
    samples: dict[str, Tensor] = {}
    for function, inputs in passes:
        # The example has passed once, but may be too small for a BatchNorm, or hold a used cache.
        with inspecting(model), contextlib.suppress(ValueError, RuntimeError):
            for module in model.modules():
                if isinstance(module, BatchNorm):
                    module.training, module.track_running_stats = True, False
            forward = functools.partial(function, **inputs)
            samples = sample_inputs(model, names, forward, noise) | samples
    return samples


def activity_of(sample: Tensor) -> Activity:
    activity = Activity()
    activity.add(sample.contiguous()[None], 1.0, 0.0)
    return activity


def input_sizes(
    model: nn.Module, names: Collection[str], passes: Sequence[Pass]
) -> dict[str, float]:
    """The rms of each named layer's input, for the layers that ran and got finite values."""
    found = {n: activity_of(x) for n, x in _samples_in_training(model, names, passes).items()}
    return {n: math.hypot(a.mean, a.std) for n, a in found.items() if not a.non_finite}


def amplification(model: nn.Module, names: Collection[str], passes: Sequence[Pass]) -> float:
    """The largest factor by which noise on the named layers' outputs grows in a forward pass.

    It stands in for the size of the gradients, which would take the memory of a backward pass.
    """
    noise = rounding_error(model)
    clean, noisy = (_samples_in_training(model, names, passes, size) for size in (0, noise))
    # The median passes over the few tokens that a router sends to another expert.
    changes = (
        (noisy[name] - x).abs().median() / x.square().mean().sqrt()
        for name, x in clean.items()
        if name in noisy and noisy[name].shape == x.shape and x.any()
    )
    return max([1.0, *(float(change.nan_to_num(math.inf)) / noise for change in changes)])


class Reading:
    """Of the tokens that were added. A norm counts as a DyT whose alpha is 1."""

    def __init__(self, layer: nn.Module) -> None:
        self._inputs, self._arguments = Activity(), Activity()
        self._alpha, self._shift = torch.ones(1, device="cpu"), None
        if isinstance(layer, DyT):
            self._alpha = _on_cpu(layer.alpha)
            self._shift = None if layer.shift is None else _on_cpu(layer.shift)
        self.alpha = float(self._alpha.mean())  # if there is one for each channel
        self.tokens = 0
        self.peak = 0.0  # the largest |alpha * x + shift|

    def add(self, rows: Tensor) -> None:
        """Takes float32 tokens on the CPU."""
        arguments = squash_input(rows, self._alpha, self._shift, False)
        self._inputs.add(rows.contiguous(), 1.0, 0.0)
        self._arguments.add(arguments.contiguous(), 1.0, 0.0)
        self.tokens += len(rows)
        self.peak = max(self.peak, float(arguments.abs().max()))

    @property
    def std(self) -> float:
        return self._inputs.std

    @property
    def saturated(self) -> float:
        """The share of inputs with |alpha * x + shift| > 2."""
        return self._arguments.saturated_share

    @property
    def is_finite(self) -> bool:
        return self._inputs.non_finite == 0 and math.isfinite(self.alpha)


def read_sample(layer: nn.Module, x: Tensor, channels_first: bool = False) -> Reading | None:
    """Measures a sample of `x`, or of this rank's shard of it. None if it has no values."""
    x, alpha = local_shard(x), torch.ones(1, device="cpu")
    if isinstance(layer, DyT):
        channels_first, alpha = layer.channels_first, local_shard(layer.alpha)
    if x.is_meta or x.is_nested or x.numel() == 0 or alpha.numel() == 0:
        return None
    # Whole tokens, so that every channel counts equally: a few channels make the tails.
    tokens, reading = token_rows(x, alpha.shape, channels_first), Reading(layer)
    reading.add(even_sample(tokens.reshape(-1, tokens.shape[-1])))
    return reading


def _on_cpu(values: Tensor) -> Tensor:
    return debug_unwrap(local_shard(values)).detach().flatten().cpu()
