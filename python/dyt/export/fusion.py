"""Exports each DyT as one custom node, which the library in bindings/onnxruntime runs."""

from __future__ import annotations

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn

from dyt.layer import DyT
from dyt.model.variations import PADDING_MASKS
from dyt.ops.formula import Form

DOMAIN = "dyt"
VERSION = 1


def check_dtypes(model: nn.Module) -> None:
    """Raises unless each DyT is float32. During the trace, the exporter would bury the error."""
    for name, module in model.named_modules():
        if isinstance(module, DyT) and module.alpha.dtype != torch.float32:
            raise ValueError(
                f"the fused operator is for float32, but {name or 'the layer'} is "
                f"{module.alpha.dtype}; call .float() on the model, or export it unfused"
            )


def as_node(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shift: Tensor | None,
    form: Form,
) -> Tensor:
    """Emits one `DyT` node in place of the formula's operators, during an export."""
    _, channels_first, squash = form
    absent = torch.zeros(0, dtype=torch.float32, device=x.device)
    inputs = [x, alpha, *(absent if tensor is None else tensor for tensor in (weight, bias, shift))]
    for tensor in inputs:
        if tensor.dtype != torch.float32:
            raise ValueError(f"the fused operator is for float32, but a DyT got {tensor.dtype}")
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::DyT",
        inputs,
        {"squash": squash, "channels_first": int(channels_first)},
        dtype=x.dtype,
        shape=x.shape,
        version=VERSION,
    )


def absorb_additions(graph: Any) -> None:
    """Fuses the residual addition and the bias before each DyT into an `AddDyT` node.

    ONNX Runtime does the same for a LayerNormalization, but knows nothing of our nodes.
    """
    if not any(node.domain == DOMAIN for node in ir.traversal.RecursiveGraphIterator(graph)):
        raise ValueError("the trace met no DyT, so there is nothing to fuse; convert the model")
    sources = _sources(graph)
    for node in [node for node in graph if node.domain == DOMAIN]:
        total, *parameters = node.inputs
        addends = _addends(total)
        # The trace takes two inputs' axes for one if the example's are equal, yet Add broadcasts.
        if len({sources.get(addend.name, frozenset()) for addend in addends}) > 1:
            continue
        # A computed parameter might depend on the sum.
        constant = all(_is_constant(parameter) for parameter in parameters)
        if constant and addends and all(_same_shape(addend, total) for addend in addends):
            _absorb(graph, node, *addends)
    graph.sort()


def _sources(graph: Any) -> dict[str, frozenset[str]]:
    """Maps each value's name to the graph inputs that it depends on, other than padding masks."""
    sources = {x.name: frozenset({x.name} - PADDING_MASKS.keys()) for x in graph.inputs}
    for node in graph:
        # A size that the trace took for equal may be read from any input.
        inputs = [] if node.op_type == "Shape" else filter(None, node.inputs)
        found = frozenset[str]().union(*(sources.get(x.name, ()) for x in inputs))
        sources |= {output.name: found for output in node.outputs}
    return sources


def _addends(value: Any) -> tuple[Any, ...]:
    node = value.producer()
    is_sum = node is not None and (node.domain, node.op_type) == ("", "Add")
    return tuple(node.inputs) if is_sum else ()


def _is_constant(value: Any) -> bool:
    return ir.convenience.get_const_tensor(value) is not None


def _same_shape(a: Any, b: Any) -> bool:
    known = a.shape is not None and all(isinstance(n, int) or n.value for n in a.shape)
    return bool(known and a.shape == b.shape)


def _split_bias(node: Any, value: Any) -> tuple[Any, Any] | None:
    """Splits `value` into x + x_bias, if the node can take that bias and is the only reader."""
    if node.attributes["channels_first"].value or len(value.uses()) > 1 or value.is_graph_output():
        return None
    given = [p.shape for p in node.inputs[1:5] if p.shape not in ([], [0], [1])]
    channels = [value.shape[-1]] if len(value.shape) else None
    addends = _addends(value)
    for x, bias in (addends, addends[::-1]) if addends and channels else ():
        fits = all(shape == channels for shape in (bias.shape, *given))
        if fits and _is_constant(bias) and _same_shape(x, value):
            return x, bias
    return None


def _absorb(graph: Any, node: Any, x: Any, residual: Any) -> None:
    total, *parameters = node.inputs
    if _split_bias(node, x) is None and _split_bias(node, residual) is not None:
        x, residual = residual, x
    replaced = [node, total.producer()]
    if split := _split_bias(node, x):
        replaced.append(x.producer())
    x, x_bias = split or (x, _absent(graph))
    inputs = [x, *parameters, residual, x_bias]
    fused = ir.Node(
        DOMAIN, "AddDyT", inputs, node.attributes.values(), num_outputs=2, name=node.name
    )
    ir.convenience.replace_nodes_and_values(
        graph, node, replaced, [fused], [node.outputs[0], total], fused.outputs
    )


def _absent(graph: Any) -> Any:
    name = "dyt.absent"
    if name not in graph.initializers:
        empty = ir.tensor([], ir.DataType.FLOAT, name=name)
        graph.register_initializer(
            ir.Value(
                name=name, const_value=empty, shape=empty.shape, type=ir.TensorType(empty.dtype)
            )
        )
    return graph.initializers[name]
