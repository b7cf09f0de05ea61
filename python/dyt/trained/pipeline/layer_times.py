"""The time of a model and of its norms, beside that of the converted model and its DyTs."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.modes import evaluating
from dyt.common.timing import Clock, Job, clock_for, interleave, quartiles
from dyt.layer import DyT
from dyt.model.batches import Batch, Call, device_of
from dyt.model.runner import Runner, tapping

_ROUNDS = 9
_SECONDS_A_LAYER, _SECONDS_FOR_LAYERS, _SECONDS_FOR_WHOLE = 0.04, 1.5, 1


def time_both(original: nn.Module, converted: nn.Module, batch: Batch) -> dict[str, Any]:
    """Seconds for one forward pass on `batch`: of each replaced layer, and of the whole.

    On a slow or busy machine there are fewer rounds, down to one, and later layers are left out.
    """
    names = [name for name, module in converted.named_modules() if isinstance(module, DyT)]
    clock = clock_for(device_of(original))
    race = functools.partial(_race, clock)
    with evaluating(original, converted), torch.no_grad():
        inputs, layers = _inputs(original, names, batch), []
        deadline = clock() + _SECONDS_FOR_LAYERS
        for name, x in inputs.items():
            calls = (functools.partial(m.get_submodule(name), x) for m in (original, converted))
            times = race(*calls, seconds=_SECONDS_A_LAYER)
            layers.append({"name": name, "shape": list(x.shape), **times})
            if clock() > deadline:
                break
        calls = (functools.partial(Runner(model).run, batch) for model in (original, converted))
        whole = race(*calls, seconds=_SECONDS_FOR_WHOLE)
    return {"threads": torch.get_num_threads(), "layers": layers, "whole": whole}


def _inputs(model: nn.Module, names: list[str], batch: Batch) -> dict[str, Tensor]:
    """The input of each named layer, at its first call."""
    layers = {model.get_submodule(name): name for name in names}
    inputs: dict[Call, Tensor] = {}
    with tapping(layers, inputs.__setitem__):
        Runner(model).run(batch)
    return {layers[layer]: x for (layer, earlier_calls), x in inputs.items() if not earlier_calls}


def _race(clock: Clock, norm: Job, dyt: Job, *, seconds: float) -> dict[str, Any]:
    samples = interleave({"norm": norm, "dyt": dyt}, _ROUNDS, clock, seconds)
    estimates = {name: quartiles(values) for name, values in samples.items()}
    return {name: {"q1": e.low, "median": e.median, "q3": e.high} for name, e in estimates.items()}
