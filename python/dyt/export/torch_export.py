"""Calls `torch.onnx.export`, and names the graph's inputs, outputs and dynamic axes."""

from __future__ import annotations

import contextlib
import io
import logging
import math
import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn
from torch.export import Dim

from dyt._core import version
from dyt.common.errors import UserError, causes, resource_problem
from dyt.common.modes import isolated_eval
from dyt.common.tensors import tensors_in
from dyt.common.torch_internals import parameters_of
from dyt.export import fusion, opsets
from dyt.export.drafts import PRODUCER, weights_of
from dyt.export.sizes import Sizes
from dyt.layer import DyT
from dyt.model.checking import Trial
from dyt.model.runner import Runner
from dyt.model.snapshot import Snapshot
from dyt.ops.formula import stand_in

Axes = Mapping[str, Mapping[int, str]]

# A node on constants is worked out, unless that would copy a table of this many values.
_LARGEST_FOLDED = 1 << 22
# Protobuf ends at 2 GiB, and the graph needs room too.
_ONE_FILE_BYTES = 1_500_000_000


def named_outputs(output: object) -> dict[str, Tensor]:
    """Names the output tensors by their dict keys, or else `output`, numbered if several."""
    named = {}
    for key, value in output.items() if isinstance(output, Mapping) else [("output", output)]:
        for index, tensor in enumerate(tensors_in(value)):
            named[str(key) if isinstance(value, Tensor) else f"{key}_{index}"] = tensor
    return named


class Flat(nn.Module):
    """Wraps the model as a function from tensors to tensors, for the exporter."""

    def __init__(
        self, model: nn.Module, inputs: Mapping[str, Any], mode: Callable[[], Any]
    ) -> None:
        """The trace runs inside `mode`."""
        super().__init__()
        self.mode = mode
        self.model, self.tensors, self.training = model, _tensors_of(inputs), False
        self._constants = {k: v for k, v in inputs.items() if k not in self.tensors}

    def outputs(self, /, **tensors: Tensor) -> dict[str, Tensor]:
        return named_outputs(Runner(self.model).run(self._constants | tensors))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        with self.mode():
            return list(self.outputs(**dict(zip(self.tensors, tensors, strict=True))).values())

    def trial(self, tensors: Mapping[str, Tensor], description: str = "the example") -> Trial:
        return Trial(self.model, self.outputs, tensors, description)


def trace(flat: Flat, fused: bool, axes: Axes | None) -> tuple[Any, Sizes]:
    tensors = flat.tensors
    wanted = _usual_axes(tensors) if axes is None else _checked(axes, tensors)
    freedom = Dim.AUTO if axes is None else Dim.DYNAMIC
    shapes = [dict.fromkeys(wanted.get(name, ()), freedom) for name in tensors]
    if fused:
        fusion.check_dtypes(flat.model)
    with flat.trial(tensors).calling() as call:
        outputs = cast(dict[str, Tensor], call())
    if not any(output.isfinite().any() for output in outputs.values()):
        raise ValueError("the model must return finite tensors, alone or in a tuple, list or dict")
    with contextlib.ExitStack() as stack:
        stack.enter_context(Snapshot(flat.model))  # The exporter's own tensors have no values.
        stack.callback(stand_in.reset, stand_in.set(fusion.as_node if fused else None))
        stack.enter_context(isolated_eval(flat.model))
        for module in flat.model.modules():
            if isinstance(module, DyT) and not fused:
                _use_sigmoid_if_shifted(module)
        program = torch.onnx.export(
            flat,
            ([x.clone() for x in tensors.values()],),
            input_names=list(tensors),
            output_names=[f"{name}_out" if name in tensors else name for name in outputs],
            dynamic_shapes=(shapes,),
            opset_version=opsets.USUAL,
            verbose=False,
        )
    assert program is not None
    optimizer.optimize_ir(program.model, should_fold=_is_small)
    if fused:
        fusion.absorb_additions(program.model)
    names = _name_axes(program.model.graph, wanted, _masks(tensors) if axes is None else tensors)
    return program.model, Sizes(program.exported_program, tensors, names)


def _is_small(node: Any) -> bool | None:
    """None leaves it to the optimiser, whose own limit would keep a long text's positions."""
    shapes = [value.shape for value in (*node.inputs, *node.outputs) if value is not None]
    known = all(shape is not None and shape.is_static() for shape in shapes)
    return (known and max(map(math.prod, shapes)) <= _LARGEST_FOLDED) or None


def _use_sigmoid_if_shifted(layer: DyT) -> None:
    """Rewrites w * tanh(u) + b as -2w * sigmoid(-2u) + (b + w), until the snapshot is restored.

    A large shift puts tanh near 1, where float16 is coarse, and the bias then cancels most of it.
    The sigmoid is near 0 there, so a runtime that rounds after each operator loses less.
    """
    own: Any = parameters_of(layer)
    is_plain = all(own.get(name) is not None for name in ("alpha", "shift", "weight", "bias"))
    if is_plain and layer.squash == "tanh" and (layer.init_shift or 0) >= 1:
        new = {name: -2 * own[name] for name in ("alpha", "shift", "weight")}
        real = torch.promote_types(own["bias"].dtype, torch.float32)
        new["bias"] = own["bias"].to(real) + own["weight"]
        own.update({name: nn.Parameter(values.detach()) for name, values in new.items()})
        layer.squash = "sigmoid"


def _tensors_of(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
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


def _name_axes(graph: Any, wanted: Axes, trusted: Container[str]) -> dict[str, str]:
    """Gives each of the trace's symbols a name. Runtimes take axes of one name to be equal.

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
    return names


def save(model: Any, path: Path) -> None:
    model.producer_name, model.producer_version = PRODUCER, version
    opset = onnx.helper.make_opsetid("", model.opset_imports.get("", opsets.USUAL))
    model.ir_version = onnx.helper.find_min_ir_version_for([opset])
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()  # stack traces, with this machine's paths
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    ir.save(model, path, external_data=weights_of(path).name if size > _ONE_FILE_BYTES else None)


@contextlib.contextmanager
def quiet_exporter() -> Iterator[None]:
    """Silences PyTorch's exporters, and cuts their pages of error down to one line."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    except RuntimeError as error:  # The base of both exporters' errors.
        cause = str(error.__cause__ or list(causes(error))[-1]).strip().partition("\n")[0]
        problem = f"PyTorch cannot export this model: {cause[:300]}"
        raise UserError(resource_problem(error) or problem) from error
    finally:
        logging.disable(logging.NOTSET)
