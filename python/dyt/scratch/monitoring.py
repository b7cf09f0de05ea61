"""Watches a model's DyT layers and norms while it trains."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.torch_internals import has_loaded_compiler, is_in_backward, uncompiled, unseen
from dyt.layer import DyT
from dyt.model.measuring import COLLAPSED_SHARE, Reading, read_sample
from dyt.model.norms import recognise_all

_LONGEST_HISTORY = 2000
_NORMS = ("layernorm", "rmsnorm")
Listener = Callable[[nn.Module, Tensor | None], None]

_hooks: weakref.WeakValueDictionary[int, Hook] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Monitor:
    """Records each DyT's alpha and saturation during training, and warns once training collapses.

    It also watches LayerNorms and RMSNorms, so that a run with them can be compared. It adds
    forward hooks, so use it in a `with` block, or call `close`. One `RuntimeWarning` comes as soon
    as a DyT is more than half saturated, or not finite. Of a layer that runs several times in a
    pass, the most saturated call counts.

    A reading takes a sample of whole tokens, about 65,000 elements a layer, and copies it to the
    CPU, which synchronises a GPU. Each rank sees its own part of the batch. It works under
    `torch.compile` with no graph break; what is compiled already is compiled again.

    Args:
        model: A model with DyT layers or norms.
        every: Reads the first forward pass in training mode, and one in this many after that.

    Attributes:
        history: A dict for each reading, with the `metrics` and the `step`, which counts forward
            passes from 0. Each time that it reaches 2,000 readings, every second one is dropped.

    Raises:
        ValueError: The model has no such layer, or `every` is not a positive int.

    Examples:
        >>> import torch, dyt
        >>> model = torch.nn.Sequential(dyt.DyT(4))
        >>> with dyt.Monitor(model) as monitor:
        ...     y = model(torch.tensor([0.0, 1.0, 2.0, 9.0]))
        >>> monitor.metrics()["dyt/0/saturated"]
        0.25
        >>> [entry["step"] for entry in monitor.history]
        [0]
    """

    def __init__(self, model: nn.Module, *, every: int = 5) -> None:
        if type(every) is not int or every < 1:
            raise ValueError(f"every must be a positive int, got {every!r}")
        model = uncompiled(model)
        norms = {m: b for m, b in recognise_all(model).items() if b.kind in _NORMS}
        self._names = {
            m: name for name, m in model.named_modules() if isinstance(m, DyT) or m in norms
        }
        if not self._names:
            raise ValueError("the model has no DyT layer or norm to watch")
        self._channels_first = {m for m, behaviour in norms.items() if behaviour.channels_first}
        self.history: list[dict[str, float]] = []
        self._every = self._kept_every = every
        self._step = -1
        self._clock: nn.Module | None = None
        self._latest: dict[nn.Module, tuple[int, Reading]] = {}
        self._has_warned = False
        self._hooks = listen([(model, self._tick), *((m, self._observe) for m in self._names)])

    @staticmethod
    def callback(*, every: int = 5) -> Any:
        """Returns a callback for transformers' `Trainer`, which watches the model that it trains.

        Its attribute `monitor` is the Monitor of the last run. Each entry of the Trainer's log
        history gains the metrics.

        Args:
            every: As for the class.
        """
        return importlib.import_module("dyt.scratch.callback").MonitorCallback(Monitor, every)

    def metrics(self) -> dict[str, float]:
        """Returns the latest readings, as a flat dict for any logger.

        Returns:
            `dyt/LAYER/inverse_std`, of the layer's input. For a DyT also `dyt/LAYER/alpha`, and
            `dyt/LAYER/saturated`, the share of that input with `abs(alpha * x) > 2`.
        """
        return {key: x for layer in self._latest for key, x in self._metrics_of(layer).items()}

    def _metrics_of(self, layer: nn.Module) -> dict[str, float]:
        reading = self._latest[layer][1]
        values = {"inverse_std": 1 / reading.std if reading.std else math.inf}
        if isinstance(layer, DyT):
            values = {"alpha": reading.alpha, **values, "saturated": reading.saturated}
        prefix = "/".join(filter(None, ("dyt", self._names[layer])))
        return {f"{prefix}/{name}": value for name, value in values.items()}

    def close(self) -> None:
        """Removes the hooks. The readings stay."""
        self._hooks.close()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close()
        if error is None and self._step < 0:
            warnings.warn(
                "the Monitor read nothing, as its model never ran in training mode. With a "
                "Trainer, use dyt.Monitor.callback()",
                RuntimeWarning,
                stacklevel=2,
            )

    def _tick(self, clock: nn.Module, _: Tensor | None) -> None:
        self._step, self._clock = self._step + 1, clock

    def _observe(self, layer: nn.Module, x: Tensor | None) -> None:
        # Where only parts of the model are called, the first layer that ran counts the passes.
        if self._clock is None or (layer is self._clock and self._names[layer]):
            self._tick(layer, x)
        if x is None or self._step % self._every:
            return
        if (reading := read_sample(layer, x, layer in self._channels_first)) is None:
            return
        step, earlier = self._latest.get(layer, (-1, reading))
        if step != self._step or reading.saturated > earlier.saturated or not reading.is_finite:
            self._latest[layer] = self._step, reading
            self._remember(layer)
        if isinstance(layer, DyT) and not self._has_warned:
            self._warn_of_collapse(layer, reading)

    def _remember(self, layer: nn.Module) -> None:
        if self._step % self._kept_every:
            return
        if not self.history or self.history[-1]["step"] != self._step:
            if len(self.history) == _LONGEST_HISTORY:
                self.history[:], self._kept_every = self.history[::2], 2 * self._kept_every
            self.history.append({"step": self._step})
        self.history[-1].update(self._metrics_of(layer))

    def _warn_of_collapse(self, layer: DyT, reading: Reading) -> None:
        if reading.is_finite and not reading.saturated > COLLAPSED_SHARE:
            return
        self._has_warned = True
        state = f"{reading.saturated:.0%} saturated" if reading.is_finite else "not finite"
        warnings.warn(
            f"training is collapsing: at pass {self._step + 1} the input of {self._names[layer]} "
            f"is {state} (alpha {reading.alpha:.3g}, 1/std {1 / (reading.std or math.nan):.3g}), "
            "so little gradient gets back through it. Start again after dyt.restart(model), or, "
            "if the run had its values already, with a lower learning rate or a longer warm-up",
            RuntimeWarning,
            stacklevel=1,
        )


def _hear(x: Tensor | None, number: Tensor, order: Tensor) -> None:
    if hook := _hooks.get(int(number)):
        hook.hear(x)


@functools.cache
def _define_operator() -> object:
    """It claims to write to `order`, so that the compiler neither drops nor reorders the calls."""
    return torch.library.custom_op("dyt::listen", _hear, mutates_args=["order"])


class Hook:
    """A forward pre-hook that hands over a module's input, also from inside a compiled graph.

    In a copy or a pickle of the model it does nothing.
    """

    def __init__(
        self, listener: Listener | None = None, module: Any = None, order: Any = None
    ) -> None:
        self._listener, self._module, self._order = listener, module, order
        self._number = torch.tensor(next(_numbers), device="cpu")
        _hooks[int(self._number)] = self

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._listener is None or not module.training:
            return
        given = [*args, *kwargs.values()]
        x = given[0] if given and isinstance(given[0], Tensor) else None
        if torch.compiler.is_compiling():
            torch.ops.dyt.listen(None if x is None else x.detach(), self._number, self._order)
        else:
            self.hear(None if x is None else torch.func.debug_unwrap(x))

    def hear(self, x: Tensor | None) -> None:
        # A checkpoint runs its part again in the backward pass, and counts the operations.
        if self._listener is not None and not is_in_backward():
            with unseen(), torch.no_grad():
                self._listener(self._module, x)

    def __reduce__(self) -> tuple[type[Hook], tuple[()]]:
        return Hook, ()


def listen(pairs: Sequence[tuple[nn.Module, Listener]]) -> contextlib.ExitStack:
    """Calls each listener before its module runs in training mode, until the result is closed."""
    _define_operator()
    hooks, order = contextlib.ExitStack(), torch.zeros(1, device="cpu")
    for module, listener in pairs:
        hook = Hook(listener, module, order)
        hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    if has_loaded_compiler():  # Code that is compiled already would miss new hooks.
        torch.compiler.reset()
    return hooks


_Hook = Hook  # Pickles of the first release name it so.
