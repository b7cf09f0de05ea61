"""Watches a model's DyT layers while it trains."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from dyt.layer import DyT
from dyt.training.readings import COLLAPSED_SHARE, Reading, read


class Monitor:
    """Logs each DyT's alpha and saturation during training, and warns once training collapses.

    It adds forward hooks, so use it in a `with` block, or call `close`. One `RuntimeWarning` comes
    as soon as a layer is more than half saturated, or not finite.

    A reading takes a sample of whole tokens, about 65,000 elements a layer, and copies it to the
    CPU, which synchronises a GPU. Under `torch.compile` the monitor breaks the graph at each
    layer. Each rank sees its own part of the batch.

    Args:
        model: A model with DyT layers.
        every: Reads the first forward pass in training mode, and one in this many after that.

    Raises:
        ValueError: The model has no DyT, or `every` is not a positive int.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(4))
        >>> with dyt.Monitor(model) as monitor:
        ...     y = model(torch.tensor([0.0, 1.0, 2.0, 9.0]))
        >>> monitor.metrics()["dyt/0/saturated"]
        0.25
    """

    def __init__(self, model: nn.Module, *, every: int = 5) -> None:
        if type(every) is not int or every < 1:
            raise ValueError(f"every must be a positive int, got {every!r}")
        self._names = {m: name for name, m in model.named_modules() if isinstance(m, DyT)}
        if not self._names:
            raise ValueError("the model has no DyT layer to watch; call dyt.convert first")
        self._every = every
        self._passes: Counter[DyT] = Counter()
        self._latest: dict[DyT, Reading] = {}
        self._has_warned = False
        hook = _Hook(self)
        self._handles = [m.register_forward_pre_hook(hook, with_kwargs=True) for m in self._names]

    def metrics(self) -> dict[str, float]:
        """Returns the latest readings, as a flat dict for any logger.

        Returns:
            `dyt/LAYER/alpha`; `dyt/LAYER/inverse_std`, of the layer's input; and
            `dyt/LAYER/saturated`, the share of that input with `abs(alpha * x) > 2`.
        """
        values = {}
        for layer, reading in self._latest.items():
            prefix = "/".join(filter(None, ("dyt", self._names[layer])))
            values[f"{prefix}/alpha"] = reading.alpha
            values[f"{prefix}/inverse_std"] = 1 / reading.std if reading.std else math.inf
            values[f"{prefix}/saturated"] = reading.saturated
        return values

    def close(self) -> None:
        """Removes the hooks. The last readings stay."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _observe(self, layer: DyT, x: torch.Tensor) -> None:
        passes = self._passes[layer]
        self._passes[layer] += 1
        if passes % self._every or (reading := read(layer, x)) is None:
            return
        self._latest[layer] = reading
        if self._has_warned or (reading.is_finite and not reading.saturated > COLLAPSED_SHARE):
            return
        self._has_warned = True
        state = f"{reading.saturated:.0%} saturated" if reading.is_finite else "not finite"
        warnings.warn(
            f"training is collapsing: at pass {passes + 1} the input of {self._names[layer]} is "
            f"{state} (alpha {reading.alpha:.3g}, 1/std {1 / (reading.std or math.nan):.3g}), so "
            "little gradient gets back through it. Start again with a smaller alpha_0 and a larger "
            "weight, a lower learning rate or a longer warm-up",
            RuntimeWarning,
            stacklevel=1,
        )


class _Hook:
    """The monitor's forward pre-hook. In a copy or a pickle of the model it does nothing."""

    def __init__(self, monitor: Monitor | None = None) -> None:
        # Statistics have no place in a compiled graph.
        self._observe = None if monitor is None else torch.compiler.disable(monitor._observe)

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._observe is not None and layer.training:
            self._observe(layer, args[0] if args else kwargs["x"])

    def __reduce__(self) -> tuple[type[_Hook], tuple[()]]:
        return _Hook, ()
