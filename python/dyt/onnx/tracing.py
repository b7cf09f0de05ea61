"""Drives PyTorch's exporter, and names the inputs, outputs and axes of what it gives."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.export import Dim

from dyt._core import version
from dyt.onnx import fusion
from dyt.onnx.files import PRODUCER, weights_of
from dyt.ops.formula import stand_in
from dyt.surgery.dry_run import tensors_in
from dyt.trained.batches import evaluating, run

Axes = Mapping[str, Mapping[int, str]]

# Protobuf ends at 2 GiB, and the graph needs room too.
_ONE_FILE_BYTES = 1_500_000_000


def named_outputs(output: object) -> dict[str, Tensor]:
    """A dict's tensors by their keys, and others as `output`; several in one place are numbered."""
    named = {}
    for key, value in output.items() if isinstance(output, Mapping) else [("output", output)]:
        for index, tensor in enumerate(tensors_in(value)):
            named[str(key) if isinstance(value, Tensor) else f"{key}_{index}"] = tensor
    return named


class _Flat(nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: nn.Module, inputs: Mapping[str, Any], names: list[str]) -> None:
        super().__init__()
        self.model, self._names, self.training = model, names, False
        self._constants = {name: value for name, value in inputs.items() if name not in names}

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        inputs = self._constants | dict(zip(self._names, tensors, strict=True))
        return list(named_outputs(run(self.model, inputs)).values())


def trace(model: nn.Module, inputs: Mapping[str, Any], fused: bool, axes: Axes | None) -> Any:
    tensors = _tensors_of(inputs)
    wanted = _usual_axes(tensors) if axes is None else _checked(axes, tensors)
    freedom = Dim.AUTO if axes is None else Dim.DYNAMIC
    shapes = [dict.fromkeys(wanted.get(name, ()), freedom) for name in tensors]
    if fused:
        fusion.check_dtypes(model)
    with evaluating(model):
        with torch.no_grad():
            outputs = list(named_outputs(run(model, inputs)))
        if not outputs:
            raise ValueError("the model must return tensors, alone or in a tuple, list or dict")
        token = stand_in.set(fusion.as_node if fused else None)
        try:
            program = torch.onnx.export(
                _Flat(model, inputs, list(tensors)),
                (list(tensors.values()),),
                input_names=list(tensors),
                output_names=[f"{name}_out" if name in tensors else name for name in outputs],
                dynamic_shapes=(shapes,),
                verbose=False,
            )
        finally:
            stand_in.reset(token)
    assert program is not None
    if fused:
        fusion.absorb_additions(program.model.graph)
    _name_axes(program.model.graph, wanted, _masks(tensors) if axes is None else tensors)
    return program.model


def _tensors_of(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    if not isinstance(inputs, Mapping):
        raise TypeError(
            f"example_inputs must be a dict of keyword arguments, but is {type(inputs).__name__}"
        )
    for name, value in inputs.items():
        if not isinstance(value, Tensor) and tensors_in(value):
            raise ValueError(f"{name} has tensors inside it; each must be an argument of its own")
    # The exporter would take one tensor under two names for one input.
    tensors = {k: v.detach().clone() for k, v in inputs.items() if isinstance(v, Tensor)}
    if not tensors:
        raise ValueError("example_inputs must hold a tensor, but has none")
    return tensors


def _usual_axes(tensors: Mapping[str, Tensor]) -> Axes:
    by_rank: dict[int, dict[int, str]] = {0: {}, 2: {0: "batch", 1: "length"}}
    by_rank[3] = by_rank[2]
    return {name: by_rank.get(x.dim(), {0: "batch"}) for name, x in tensors.items()}


def _checked(axes: Axes, tensors: Mapping[str, Tensor]) -> Axes:
    for name, named in axes.items():
        if name not in tensors:
            raise ValueError(f"dynamic_axes names {name!r}, but the inputs are {list(tensors)}")
        rank = tensors[name].dim()
        if not (isinstance(named, Mapping) and all(axis in range(rank) for axis in named)):
            raise ValueError(
                f"dynamic_axes[{name!r}] must map axes from 0 to {rank - 1} to names, "
                f"but is {named!r}"
            )
    return axes


def _masks(tensors: Mapping[str, Tensor]) -> list[str]:
    """The padding masks of the first input."""
    first = next(iter(tensors.values()))
    return [k for k, x in tensors.items() if k == "attention_mask" and x.shape == first.shape]


def _name_axes(graph: Any, wanted: Axes, trusted: Container[str]) -> None:
    """Runtimes take axes of one name to be equal.

    So a name is shared only where the trace proved that, or by the `trusted` inputs.
    """
    names: dict[str, str] = {}
    for value in graph.inputs:
        for axis, name in wanted.get(value.name, {}).items():
            symbol = str(value.shape[axis])
            if symbol.isidentifier() and symbol not in names:
                taken = name in names.values() and value.name not in trusted
                names[symbol] = f"{value.name}_{name}" if taken else name

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(size))

    nodes = ir.traversal.RecursiveGraphIterator(graph)
    for value in (*graph.inputs, *(value for node in nodes for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([renamed(size) for size in value.shape])


def save(model: Any, path: Path) -> None:
    model.producer_name, model.producer_version = PRODUCER, version
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()  # stack traces, with this machine's paths
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    ir.save(model, path, external_data=weights_of(path).name if size > _ONE_FILE_BYTES else None)
