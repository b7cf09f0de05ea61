"""Runs a model in floating point, with the rounding of its integer form."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from dyt.analysis.batches import Batch, sent_to
from dyt.integer import grids
from dyt.integer.boosts import choose_boosts
from dyt.integer.grids import TABLE_LIMITS
from dyt.integer.lowering import lower
from dyt.integer.scales import Scales
from dyt.integer.tracing import Trace, name_of

_UNLIMITED = (-math.inf, math.inf)


class Simulation(nn.Module):
    """It follows the `trained` parameters of the model. Call `calibrate` or `fits` first."""

    def __init__(self, model: nn.Module, example: Batch, trained: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.model, self.trace, self._trained = model, Trace(model, example), set(trained)

    def forward(self, **batch: Tensor) -> Any:
        return self.with_layers(batch)[0]

    def with_layers(self, batch: Batch) -> tuple[Any, dict[nn.Module, list[Tensor]]]:
        """The model's output, and what each DyT gave at each of its calls."""
        inputs = sent_to(self.model, batch)
        outputs, found = self.lowered(*(inputs[name] for name in self.trace.inputs))
        layers: dict[nn.Module, list[Tensor]] = defaultdict(list)
        for layer, y in zip(self.trace.layers.values(), found, strict=True):
            layers[layer].append(y)
        return self.trace.structure.unflatten(list(outputs)), layers

    def fits(self, scales: Scales) -> bool:
        """Takes the scales, and says whether they cover the whole graph."""
        try:
            self.lowered, self.grids = lower(self.trace, scales.boosts, self._trained)
            for name, grid in self.grids.items():
                grid.range = scales.ranges[name]
        except KeyError:
            return False
        self.scales = scales
        return True

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Batch], known: Scales | None = None) -> None:
        """Chooses the scales that are not `known`."""
        known = known or Scales()
        boosts = choose_boosts(self.trace, (sent_to(self.model, batch) for batch in batches))
        boosts |= known.boosts
        self.lowered, self.grids = lower(self.trace, boosts, self._trained)
        for batch in batches:
            self.with_layers(batch)
        nodes = self.lowered.graph.find_nodes(op="call_module")
        limits = {self._grid(node): self._limits(node) for node in nodes}
        for name, grid in self.grids.items():
            chosen = grid.choose(limits[grid])
            grid.range = known.ranges.get(name, chosen)
        self.scales = Scales(boosts, {name: g.range for name, g in self.grids.items() if g.range})

    def _grid(self, node: Any) -> Any:
        while node.op != "call_module" and name_of(node) == "reshape":
            node = node.args[0]
        return self.lowered.get_submodule(node.target) if node.op == "call_module" else None

    def _limits(self, node: fx.Node) -> tuple[float, float]:
        """The values past which the node's reader sees no difference, as with a flat tanh."""
        readers = [user for user in node.users if name_of(user) != "sym_size"]
        if len(readers) != 1:
            return _UNLIMITED
        reader: Any = readers[0]
        name = name_of(reader)
        if name == "reshape" or reader.op == "call_module":
            return self._limits(reader)
        low, high = TABLE_LIMITS.get(name, _UNLIMITED)
        if reader.target is grids.rescaled and getattr(reader.args[1], "op", "") == "get_attr":
            factor = getattr(self.lowered, reader.args[1].target).item()
            low, high = (limit / factor for limit in self._limits(reader))
        elif reader.target is torch.ops.aten.add.Tensor:
            others = [self._grid(other) for other in reader.all_input_nodes if other is not node]
            if others and type(others[0]) is grids.Grid:
                (low, high), (least, most) = self._limits(reader), others[0].extremes()
                low, high = low - most, high - least
        return low, high
