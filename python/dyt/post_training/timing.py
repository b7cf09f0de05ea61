"""The time of a model and of its norms, beside that of the converted model and its DyTs."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, device_of, run, run_watched
from dyt.common.modes import evaluating
from dyt.layer import DyT
from dyt.post_training.curves import first_input

_MAX_ROUNDS = 201
_SECONDS_A_LAYER, _SECONDS_FOR_LAYERS, _SECONDS_FOR_WHOLE = 0.03, 2, 2


def time_both(original: nn.Module, converted: nn.Module, batch: Batch) -> dict[str, Any]:
    """Seconds for one forward pass on `batch`: of each replaced layer, and of the whole.

    On a slow or busy machine there are fewer rounds, down to one, and later layers are left out.
    """
    names = [name for name, module in converted.named_modules() if isinstance(module, DyT)]
    race = functools.partial(_race, device_of(original))
    with evaluating(original, converted), torch.no_grad():
        inputs, layers = _inputs(original, names, batch), []
        deadline = time.perf_counter() + _SECONDS_FOR_LAYERS
        for name, x in inputs.items():
            calls = (functools.partial(m.get_submodule(name), x) for m in (original, converted))
            times = race(*calls, seconds=_SECONDS_A_LAYER)
            layers.append({"name": name, "shape": list(x.shape), **times})
            if time.perf_counter() > deadline:
                break
        calls = (functools.partial(run, model, batch) for model in (original, converted))
        whole = race(*calls, seconds=_SECONDS_FOR_WHOLE)
    return {"threads": torch.get_num_threads(), "layers": layers, "whole": whole}


def _inputs(model: nn.Module, names: list[str], batch: Batch) -> dict[str, Tensor]:
    inputs: dict[str, Tensor] = {}

    def keep(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        inputs.setdefault(name, first_input(args, kwargs))

    with contextlib.ExitStack() as hooks:
        for name in names:
            register = model.get_submodule(name).register_forward_pre_hook
            hooks.enter_context(register(functools.partial(keep, name), with_kwargs=True))
        run_watched(model, batch)
    return inputs


def _race(
    device: torch.device, norm: Callable[[], object], dyt: Callable[[], object], *, seconds: float
) -> dict[str, Any]:
    """The two take turns, and turns at going first, so that drift and caches favour neither."""
    calls = {"norm": norm, "dyt": dyt}
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    for turn in range(_MAX_ROUNDS + 1):
        for name in sorted(calls, reverse=turn % 2 == 0):
            start = time.perf_counter()
            calls[name]()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return {name: _quartiles(values[1:] or values) for name, values in times.items()}  # warmed up


def _quartiles(values: list[float]) -> dict[str, float]:
    quartiles = torch.tensor(values).quantile(torch.tensor([0.25, 0.5, 0.75]))
    return dict(zip(("q1", "median", "q3"), quartiles.tolist(), strict=True))
