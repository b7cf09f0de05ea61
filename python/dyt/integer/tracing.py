"""Traces a model into ATen operators, for inputs of any batch size and length."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim

from dyt.analysis.batches import Batch, device_of, looking, run, sent_to
from dyt.common.modes import unfused
from dyt.layer import DyT

_UNCHANGED = {"alias", "clone", "contiguous", "detach", "dropout"}
_VIEWS = {"_unsafe_view", "reshape", "view"}
_CASTS = {"_to_copy", "to", "type_as"}


class Trace:
    """A graph with no operator that leaves its input as it is, and no assertion."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self.inputs, self.device = list(example), device_of(model)
        flat = _Flat(model, self.inputs)
        program = _export(flat, list(sent_to(model, example).values()))
        self.graph: fx.Graph = program.graph
        self.structure = program.call_spec.out_spec
        known = program.constants | dict(flat.named_buffers(remove_duplicate=False))
        known |= dict(flat.named_parameters(remove_duplicate=False))
        specs = program.graph_signature.input_specs
        places = zip(self.graph.find_nodes(op="placeholder"), specs, strict=True)
        # The model's own tensors, not copies.
        self.tensors: dict[fx.Node, Tensor] = {n: known[s.target] for n, s in places if s.target}
        self._tidy()

        self.constants = set(self.tensors)
        self.names: dict[fx.Node, str] = {}  # which another trace of the model gives again
        self.layers: dict[fx.Node, DyT] = {}  # by the node of each call's output
        counts: Counter[str] = Counter()
        modules = dict(flat.named_modules(remove_duplicate=False))
        for node in self.graph.nodes:
            if node.op == "call_function":
                place = f"{_module_of(node).partition('.')[2]}:{name_of(node)}"
                if self.constants.issuperset(node.all_input_nodes):
                    self.constants.add(node)
                elif is_float(node):
                    counts[place] += 1
                    self.names[node] = f"{place}:{counts[place]}"
                layer = modules.get(_module_of(node))
                if isinstance(layer, DyT) and _module_of(node.next) != _module_of(node):
                    self.layers[node] = layer

    def _tidy(self) -> None:
        for node in list(self.graph.nodes):
            name = name_of(node)
            if node.op == "get_attr":
                raise ValueError("the model's trace branches on values, or changes its grad mode")
            if node.op != "call_function":
                continue
            is_cast = name in _CASTS and is_float(node) and is_float(node.args[0])
            is_alpha = name in _VIEWS and node.args[0] in self.tensors and node.args[1] == []
            if name in _UNCHANGED or is_cast or is_alpha:
                node.replace_all_uses_with(node.args[0])
                self.graph.erase_node(node)
            elif name.startswith(("_assert", "sym_constrain")):
                self.graph.erase_node(node)
            elif name in _VIEWS:  # The copies that they need are gone.
                node.target = torch.ops.aten.reshape.default

    def arguments(self, batch: Batch) -> list[Tensor]:
        """For `graph`."""
        return [*self.tensors.values(), *(batch[name] for name in self.inputs)]


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_float(node: Any) -> bool:
    found = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(found, Tensor) and found.is_floating_point()


def shape_of(node: Any) -> torch.Size:
    return torch.Size(node.meta["val"].shape)


def _module_of(node: fx.Node) -> str:
    return str(["", *(name for name, _ in node.meta.get("nn_module_stack", {}).values())][-1])


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, tensors: list[Tensor]) -> Any:
        with unfused():
            return run(self.model, dict(zip(self._names, tensors, strict=True)))


def _export(flat: _Flat, tensors: list[Tensor]) -> Any:
    # The trace would take an axis of 1 to be fixed.
    tensors = [torch.cat([x, x]) if len(x) == 1 else x.clone() for x in tensors]
    axes = [dict.fromkeys(range(x.dim() if x.dim() < 4 else 1), Dim.AUTO) for x in tensors]
    with looking(flat.model):
        program = torch.export.export(flat, (tensors,), dynamic_shapes=(axes,), strict=False)
        return program.run_decompositions({})  # which leaves no operator that works in place
