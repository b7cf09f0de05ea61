"""Checks a change to a model by comparing its outputs before and after, on several inputs.

trials = trials_for(model, model, example)      # the outputs before
with all_or_nothing(model):
    ...                                         # the change
    require(trials, judge, "folding")           # raises, which undoes the change
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dyt.common.errors import trying_quietly
from dyt.common.tensors import tensors_in
from dyt.model.dummy_inputs import argument_names
from dyt.model.outputs import rms_change
from dyt.model.runner import inspecting
from dyt.model.variations import variations


class Trial:
    """One forward pass of a model or a submodule, with its output from before the change."""

    def __init__(
        self,
        model: nn.Module,
        function: Callable[..., object],
        inputs: Mapping[str, Any],
        description: str = "the example",
    ) -> None:
        self._model, self._function = model, function
        self.inputs, self.description = inputs, description
        self.expected = self.outputs()

    @contextlib.contextmanager
    def calling(self) -> Iterator[Callable[[], object]]:
        """Yields the forward pass, on a copy of the inputs: a model may write into its cache."""
        model = self._model
        with inspecting(model), contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            devices = {parameter.device.type for parameter in model.parameters()}
            for device in filter(torch.amp.is_autocast_available, devices):
                stack.enter_context(torch.autocast(device, enabled=False))
            tensors = {id(t): t.detach().clone() for t in tensors_in(self.inputs)}
            yield functools.partial(self._function, **copy.deepcopy(dict(self.inputs), tensors))

    def outputs(self) -> list[Tensor]:
        """Runs the forward pass again, and returns its outputs in float64 on the CPU."""
        with self.calling() as call:
            return _numbers(call())

    def change(self) -> float:
        """The largest change in any output, as a share of that output's rms."""
        outputs = self.outputs()
        if [t.shape for t in outputs] != [t.shape for t in self.expected]:
            return math.inf
        return max(map(rms_change, outputs, self.expected), default=0.0)


def trials_for(
    model: nn.Module, function: Callable[..., object], example: Mapping[str, Any]
) -> list[Trial]:
    """Records the outputs on the example, and on each variation of it that the model accepts."""
    trials = [Trial(model, function, example)]
    arguments: list[str] = []
    with trying_quietly():  # A traced module has no signature.
        arguments = argument_names(getattr(function, "forward", function))
    for description, inputs in variations(example, arguments):
        with trying_quietly():
            trials.append(Trial(model, function, inputs, f"the example with {description}"))
    return trials


def require(trials: Iterable[Trial], judge: Callable[[Trial], str | None], action: str) -> None:
    """Raises ValueError if `judge` finds a fault in any trial. It returns the fault, or None."""
    for trial in trials:
        start = f"{action} failed its check on {trial.description}, so nothing was changed"
        try:
            with warnings.catch_warnings():  # The model gave its warnings the first time.
                warnings.simplefilter("ignore")
                fault = judge(trial)
        except Exception as error:
            raise ValueError(f"{start}: {type(error).__name__}: {error}") from error
        if fault is not None:
            raise ValueError(f"{start}: {fault}")


def _numbers(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor) and output.is_nested:
        output = output.unbind()
    elif isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    if isinstance(output, (tuple, list)):
        return [values for item in output for values in _numbers(item)]
    if not (isinstance(output, (int, float)) or hasattr(output, "__array__")):
        return []
    values = torch.as_tensor(output).cpu().to_dense()
    return [values.to(torch.promote_types(values.dtype, torch.float64), copy=True)]
