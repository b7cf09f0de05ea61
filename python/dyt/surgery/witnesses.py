"""The passes that show what can be folded, and afterwards that the output is the same."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dyt.layer import DyT
from dyt.surgery.dry_run import tensors_in
from dyt.surgery.findings import Findings
from dyt.surgery.made_up_inputs import for_model, is_library_model
from dyt.surgery.modes import undisturbed
from dyt.surgery.readers import follow
from dyt.surgery.tracing import explaining_failure


class Witness:
    """One call of the model or of a part of it, and what it returned before the fold."""

    def __init__(
        self, model: nn.Module, function: Callable[..., object], inputs: Mapping[str, Any]
    ) -> None:
        self._model, self._function, self._inputs = model, function, inputs
        self._expected = self._outputs()

    @contextlib.contextmanager
    def _call(self) -> Iterator[Callable[[], object]]:
        """The same call each time, though a model may write into its inputs, as into a cache."""
        with undisturbed(self._model), contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for device in {parameter.device.type for parameter in self._model.parameters()}:
                stack.enter_context(torch.autocast(device, enabled=False))
            tensors = {id(t): t.detach().clone() for t in tensors_in(self._inputs)}
            yield functools.partial(self._function, **copy.deepcopy(dict(self._inputs), tensors))

    def _outputs(self) -> list[Tensor]:
        with self._call() as call:
            return _numbers(call())

    def trace(self, findings: Findings) -> None:
        with self._call() as call:
            follow(self._model, call, findings)

    @property
    def has_numbers(self) -> bool:
        return any(values.isfinite().any() for values in self._expected)

    def change(self) -> float:
        """The largest change in any output, as a share of that output's rms."""
        outputs = self._outputs()
        if [t.shape for t in outputs] != [t.shape for t in self._expected]:
            return math.inf
        return max(map(_change, outputs, self._expected))


def _change(after: Tensor, before: Tensor) -> float:
    is_same = (after == before) | (after.isnan() & before.isnan())
    if is_same.all():
        return 0.0
    share = (after - before)[~is_same].norm() / before[before.isfinite()].norm()
    return float(share.nan_to_num(math.inf, math.inf))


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


def observe(
    model: nn.Module, example_inputs: Mapping[str, Any] | None
) -> tuple[Findings, list[Witness]]:
    is_on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    # A GPU may multiply float32 as TF32, which has the digits of float16.
    findings = Findings(epsilon=torch.finfo(torch.float32 if is_on_cpu else torch.float16).eps)
    if example_inputs is None:
        witnesses = list(_made_up(model, findings))
    else:
        with explaining_failure(example_inputs):
            witnesses = [Witness(model, model, example_inputs)]
            witnesses[0].trace(findings)
    if not witnesses:
        raise ValueError(
            f"no input could be made up for {type(model).__name__}; pass example_inputs, a dict "
            "of keyword arguments for its forward"
        )
    if not all(witness.has_numbers for witness in witnesses):
        raise ValueError(
            "the model returns no finite tensor on the example, so a fold could not be checked"
        )
    return findings, witnesses


def _made_up(model: nn.Module, findings: Findings) -> Iterator[Witness]:
    """Each way into the largest parts that describe their inputs, until every DyT has run."""
    for part in filter(is_library_model, model.modules()):
        layers = {module for module in part.modules() if isinstance(module, DyT)}
        for attempts in for_model(part):
            for function, inputs in () if layers <= findings.holders.keys() else attempts:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    try:
                        witness = Witness(model, function, inputs)
                    except Exception:  # A guess may fail in any way.
                        continue
                    witness.trace(findings)
                yield witness
                break
