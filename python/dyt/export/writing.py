"""Exports a model, makes the file refuse the input sizes at which it is wrong, and checks it.

A trace follows one side of each branch on a size, and records that condition as a guard. Most
guards only chose between equal ways to compute. So the file is run against the model at sizes that
break each guard, and only a guard that makes a difference is written into the file as a limit.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dyt.common.errors import trying_quietly
from dyt.common.modes import overriding
from dyt.common.torch_internals import forward_pre_hooks_of
from dyt.edits.entrance import StreamEntrance
from dyt.export import opsets
from dyt.export.comparison import OnnxFile
from dyt.export.drafts import weights_of
from dyt.export.runtime_library import library_path
from dyt.export.sizes import Point, Sizes, enforce, holds
from dyt.export.torch_export import Axes, Flat, save, trace
from dyt.model.checking import Trial, require
from dyt.model.variations import variations

# Of an output's largest value. Rounding costs about 1e-6, and a wrong graph far more than this.
_TOLERANCE = 1e-3
_GPU_TOLERANCE = 3e-2  # A GPU may multiply float32 as TF32.
_SAFE_SIZE = 600  # of an axis, however small the example's; past BERT's table of positions


class Rewrite(Protocol):
    """Changes the exported graph before it is checked."""

    def tracing(self) -> contextlib.AbstractContextManager[object]: ...
    def __call__(self, model: Any) -> None: ...


@dataclass(frozen=True)
class Form:
    fused: bool = False
    opset: int = opsets.USUAL
    rewrite: Rewrite | None = None


@dataclass(frozen=True)
class Written:
    model: Any  # as ONNX's IR
    session: Any  # of ONNX Runtime, on the file that was checked
    limits: list[Any]  # the conditions on sizes that the file enforces
    error: float  # the largest that the check found


def write(
    model: nn.Module, inputs: Mapping[str, Any], path: Path, form: Form, axes: Axes | None
) -> Written:
    """Exports the model to `path`, and raises ValueError if the file's outputs differ."""
    opsets.check(form.opset)
    hooks = (hook for module in model.modules() for hook in forward_pre_hooks_of(module).values())
    trusted = {hook: hook.are_tables_intact() for hook in hooks if isinstance(hook, StreamEntrance)}
    with overriding("are_tables_trusted", trusted):
        return _write(model, inputs, path, form, axes)


def _write(
    model: nn.Module, inputs: Mapping[str, Any], path: Path, form: Form, axes: Axes | None
) -> Written:
    fused, rewrite = form.fused, form.rewrite
    flat = Flat(model, inputs, rewrite.tracing if rewrite else contextlib.nullcontext)
    exported, sizes = trace(flat, fused, axes)
    if rewrite:
        rewrite(exported)
    opsets.convert(exported, form.opset)
    library = None
    with contextlib.suppress(FileNotFoundError):
        library = library_path() if fused else None
    values = [*model.parameters(), *flat.tensors.values()]
    if (fused and library is None) or any(map(_needs_cast, values)):
        # ONNX Runtime's CPU kernels cannot run this file, so one of standard float32 stands in.
        cast = {name: x.float() for name, x in flat.tensors.items() if _needs_cast(x)}
        written = write(copy.deepcopy(model).float(), {**inputs, **cast}, path, Form(), axes)
        weights_of(path).unlink(missing_ok=True)
        _save_limited(exported, written.limits, path)
        return written

    save(exported, path)
    check = _Check(flat, sizes, OnnxFile(path, exported.graph, library))
    for guard in sizes.guards:
        if check.matters(guard):
            check.limits.append(guard)
    if check.limits:
        del check.file  # before its file is written again
        _save_limited(exported, check.limits, path)
        check.file = OnnxFile(path, exported.graph, library)
    require(check.trials(), check.fault, "the export")
    return Written(exported, check.file.session, check.limits, check.largest_error)


def _needs_cast(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float32


def _save_limited(exported: Any, limits: list[Any], path: Path) -> None:
    if limits:
        enforce(exported.graph, limits)
    save(exported, path)


def _with_pad_tokens(model: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Puts the pad token at masked positions: a classifier finds the last real token by id."""
    pad = getattr(getattr(model, "config", None), "pad_token_id", None)
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if pad is None or ids is None or mask is None or ids.shape != mask.shape:
        return inputs
    return inputs | {"input_ids": ids.masked_fill(mask == 0, pad)}


class _Check:
    def __init__(self, flat: Flat, sizes: Sizes, file: OnnxFile) -> None:
        self._flat, self._sizes, self.file = flat, sizes, file
        self._is_on_cpu = all(parameter.is_cpu for parameter in flat.parameters())
        self._outcomes: dict[str, str] = {}
        self.limits: list[Any] = []
        self.largest_error = 0.0

    def _is_allowed(self, point: Point | None) -> bool:
        return point is not None and all(holds(limit, point) for limit in self.limits)

    def _is_safe_to_try(self, point: Point) -> bool:
        """Whether the model may be run at these sizes.

        On a GPU, an index past a table of positions would end the process.
        """
        return all(
            point[axis] <= (max(2 * size + 1, _SAFE_SIZE) if self._is_on_cpu else size)
            for axis, size in self._sizes.example.items()
        )

    def _is_close(self, error: float) -> bool:
        return error <= (_TOLERANCE if self._is_on_cpu else _GPU_TOLERANCE)

    def matters(self, guard: Any) -> bool:
        """Whether the file is wrong, or cannot be tested, at the sizes that break this guard.

        Most guards only chose between equal ways to compute.
        """
        points = list(filter(self._is_allowed, self._sizes.breaking(guard)))
        tried = list(filter(self._is_safe_to_try, points))
        if not tried:
            return bool(points)
        outcomes = {self._outcome(tried[i]) for i in (0, len(tried) // 2, -1)}
        return "differs" in outcomes or outcomes - {"both refuse"} == {"the model refuses"}

    def _outcome(self, point: Point) -> str:
        if (key := str(point)) not in self._outcomes:
            inputs, trial, outcome = self._sizes.inputs_at(point), None, "both refuse"
            with trying_quietly():
                trial = self._flat.trial(inputs)
                outcome = "differs"
            with trying_quietly():
                if trial is None:
                    self.file.outputs(inputs)
                    outcome = "the model refuses"
                elif self._is_close(self.file.error(trial)):
                    outcome = "same"
            self._outcomes[key] = outcome
        return self._outcomes[key]

    def trials(self) -> Iterator[Trial]:
        """Yields the example, then each variation that both the file and the model accept."""
        tensors, example = self._flat.tensors, self._sizes.example
        yield self._flat.trial(tensors)
        unlike = [
            (f"the example with {kind}", _with_pad_tokens(self._flat.model, inputs))
            for kind, inputs in variations(tensors, ())
        ]
        for axis, size in example.items():
            for other in {1, size + size // 2 + 1} - {size}:
                if self._is_safe_to_try(point := example | {axis: other}):
                    unlike.append((f"inputs with {axis} = {other}", self._sizes.inputs_at(point)))
        for description, inputs in unlike:
            trial = None
            if self._is_allowed(self._sizes.point_of(inputs)):
                with trying_quietly():
                    trial = self._flat.trial(inputs, description)
            if trial is not None:
                yield trial

    def fault(self, trial: Trial) -> str | None:
        error = self.file.error(trial)
        self.largest_error = max(self.largest_error, error)
        if self._is_close(error):
            return None
        return (
            f"the exported model is wrong by {error:.1e} of an output's largest value. If the "
            "model's code turns a size into a Python number, leave that axis out of dynamic_axes"
        )
