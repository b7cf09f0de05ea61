"""Runs an exported file in ONNX Runtime, and measures how far it is from the model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor

from dyt.model.checking import Trial
from dyt.model.outputs import largest_change
from dyt.model.variations import PADDING_MASKS

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def open_session(path: Path, library: str | None = None, *, keeps_order: bool = False) -> Any:
    """With `keeps_order`, the nodes run in the order in which the file has them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It raises what it would log.
    if keeps_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    if library is not None:
        options.register_custom_ops_library(library)
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no base class of their own.
        raise ValueError(f"ONNX Runtime cannot load the exported model: {error}") from error


def ports_of(session: Any) -> dict[str, dict[str, Any]]:
    """The `dtype` and the `shape` of each of its `inputs` and `outputs`."""

    def described(port: Any) -> dict[str, Any]:
        name: str = port.type.removeprefix("tensor(").removesuffix(")")
        return {"dtype": "float32" if name == "float" else name, "shape": port.shape}

    sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    return {side: {port.name: described(port) for port in ports} for side, ports in sides.items()}


class OnnxFile:
    def __init__(self, path: Path, graph: Any, library: str | None) -> None:
        self.session = open_session(path, library)
        nodes = ir.traversal.RecursiveGraphIterator(graph)
        self._is_random = any(node.op_type.startswith(_RANDOM) for node in nodes)

    def outputs(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        names = [port.name for port in self.session.get_inputs()]
        arrays = self.session.run(None, {name: inputs[name].numpy(force=True) for name in names})
        return [torch.from_numpy(array).double() for array in arrays]

    def error(self, trial: Trial) -> float:
        """The largest difference in any output, as a share of that output's largest value."""
        found = self.outputs(trial.inputs)
        wanted = [torch.view_as_real(t) if t.is_complex() else t for t in trial.expected]
        if [t.shape for t in found] != [t.shape for t in wanted]:
            return math.inf
        if self._is_random:  # The two draw different numbers.
            return 0.0
        masks = [
            (mask.cpu() != 0) == marks_real
            for name, (marks_real, _) in PADDING_MASKS.items()
            if isinstance(mask := trial.inputs.get(name), Tensor) and mask.dim() == 2
        ]
        return max(
            largest_change(*_at_real_tokens(pair, masks))
            for pair in zip(found, wanted, strict=True)
        )


def _at_real_tokens(outputs: tuple[Tensor, Tensor], masks: list[Tensor]) -> list[Tensor]:
    """Drops the outputs at padded positions, which are arbitrary in either runtime."""
    shape = outputs[0].shape[:2]
    fitting = [m for m in masks if m.shape == shape] or [m.T for m in masks if m.T.shape == shape]
    if fitting:
        return [output[torch.stack(fitting).all(dim=0)] for output in outputs]
    if not all(mask[:, 0].all() for mask in masks):  # A pooled output may read the left padding.
        return [output.flatten()[:0] for output in outputs]
    return list(outputs)
