"""Runs the forward passes that find each DyT's readers, and records their outputs for the check."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dyt.common.errors import trying_quietly
from dyt.layer import DyT
from dyt.model.checking import Trial, trials_for
from dyt.model.dummy_inputs import for_model, is_library_model
from dyt.model.readers import Findings, follow
from dyt.model.tracing import explaining_failure


def observe(
    model: nn.Module, example_inputs: Mapping[str, Any] | None
) -> tuple[Findings, list[Trial]]:
    is_on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    # A GPU may multiply float32 as TF32, which has the digits of float16.
    findings = Findings(model, torch.finfo(torch.float32 if is_on_cpu else torch.float16).eps)
    if example_inputs is None:
        trials = list(_made_up(model, findings))
    else:
        with explaining_failure(example_inputs):
            trials = _traced(model, model, example_inputs, findings)
    if not trials:
        raise ValueError(
            f"no input could be made up for {type(model).__name__}; pass example_inputs, a dict "
            "of keyword arguments for its forward"
        )
    if not any(values.isfinite().any() for values in trials[0].expected):
        raise ValueError(
            "the model returns no finite tensor on the example, so a fold could not be checked"
        )
    return findings, trials


def _traced(
    model: nn.Module, function: Callable[..., object], inputs: Mapping[str, Any], findings: Findings
) -> list[Trial]:
    """Traces the example, its variations, each bool argument flipped, and training mode."""
    trials = trials_for(model, function, inputs)
    for name, value in _flags(function, inputs).items():
        with trying_quietly():
            flipped = {**inputs, name: not value}
            trials.append(Trial(model, function, flipped, f"the example with {name}={not value}"))
    with trials[0].calling() as call:
        follow(model, call, findings)
    for trial in trials[1:]:
        with trying_quietly(), trial.calling() as call:
            follow(model, call, findings)
    with trying_quietly(), trials[0].calling() as call:
        torch.default_generator.manual_seed(0)  # so that LayerDrop cannot change the plan
        for module in model.modules():
            module.training = True
        follow(model, call, findings)
    return trials


def _flags(function: Callable[..., object], inputs: Mapping[str, Any]) -> dict[str, bool]:
    """The arguments that are True or False, as given or by default."""
    values = dict(inputs)
    with trying_quietly():
        for name, p in inspect.signature(getattr(function, "forward", function)).parameters.items():
            values.setdefault(name, p.default)
    return {name: value for name, value in values.items() if isinstance(value, bool)}


def _made_up(model: nn.Module, findings: Findings) -> Iterator[Trial]:
    """Traces each library model inside `model` on made-up inputs, until every DyT has run."""
    for part in filter(is_library_model, model.modules()):
        layers = [module for module in part.modules() if isinstance(module, DyT)]
        for attempts in for_model(part):
            have_run = all(findings.of(layer).has_run for layer in layers)
            for function, inputs in () if have_run else attempts:
                fitting = None
                with trying_quietly():
                    fitting = Trial(model, function, inputs)
                if fitting:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        trials = _traced(model, function, inputs, findings)
                    yield from trials
                    break
