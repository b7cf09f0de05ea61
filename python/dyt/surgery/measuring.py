"""Measures how large each norm's input is on an example batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dyt._core.activity import Activity
from dyt.surgery.dry_run import tensors_in
from dyt.surgery.modes import undisturbed

_LARGEST_SAMPLE = 1 << 20


def input_sizes(
    model: nn.Module, inputs: Mapping[str, Any], norms: list[nn.Module]
) -> dict[nn.Module, float]:
    """The rms at each norm's first call, where there is one to be had. Changes nothing."""
    if any(parameter.is_meta for parameter in model.parameters()) or not _varies(inputs):
        return {}
    sizes: dict[nn.Module, float] = {}

    def record(norm: nn.Module, args: Any, kwargs: Any) -> None:
        if norm not in sizes and (tensors := tensors_in((args, kwargs))):
            sizes[norm] = _rms(tensors[0])

    with undisturbed(model), contextlib.ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(record, with_kwargs=True))
        for module in model.modules():
            # An untrained BatchNorm normalises only in training mode.
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                stack.callback(setattr, module, "track_running_stats", module.track_running_stats)
                module.training, module.track_running_stats = True, False
        # The example has passed once, but may be too small for a BatchNorm, or hold a used cache.
        with contextlib.suppress(ValueError, RuntimeError):
            model(**inputs)
    return {norm: size for norm, size in sizes.items() if math.isfinite(size)}


def _varies(inputs: Mapping[str, Any]) -> bool:
    """A batch of zeros or ones gives a shape, and says nothing of the data's size."""
    tensors = [t for t in tensors_in(inputs) if t.numel() and not t.is_meta and not t.is_nested]
    return bool(tensors) and len(max(tensors, key=Tensor.numel).unique()) > 1


def _rms(x: Tensor) -> float:
    activity = Activity()
    activity.add(x.detach().flatten()[:_LARGEST_SAMPLE].float().cpu().contiguous()[None], 1.0, 0.0)
    return math.hypot(activity.mean, activity.std)
