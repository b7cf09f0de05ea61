"""The result of readers.py: which layers read each DyT's output, and what prevents a fold."""

from __future__ import annotations

import math

from torch import nn

from dyt._core import graph as core
from dyt.common.torch_internals import parameters_of
from dyt.layer import DyT
from dyt.model.regions import Region


class Findings:
    """The core's findings over one or more forward passes, with what only Python can see."""

    def __init__(self, model: nn.Module, epsilon: float) -> None:
        self.epsilon = epsilon  # of the narrowest dtype that was computed in
        self.modules = list(model.modules())
        self.parameters: list[str] = []  # their names, by id
        self._ids = {module: place for place, module in enumerate(self.modules)}
        layers = (module for module in self.modules if isinstance(module, DyT))
        biased = {self._ids[x] for x in layers if parameters_of(x).get("bias") is not None}
        self.readers = core.Readers(biased)
        # For each call of a layer with a bias: its output's size before that is added, over after.
        self.cancellations: dict[DyT, list[float]] = {}
        self.operands: set[int] = set()  # the Python ids of parameters that took any part

    @property
    def tolerance(self) -> float:
        """The relative change in an output that rounding may cause: half the dtype's digits."""
        return math.sqrt(self.epsilon)

    def add(self, graph: core.Graph) -> None:
        self.readers.add(graph)
        self.parameters = [parameter.name for parameter in graph.parameters]

    def refuse(self, layer: DyT, reason: str) -> None:
        self.readers.refuse(self._ids[layer], reason)

    def of(self, layer: DyT) -> core.NormReaders:
        return self.readers.of(self._ids[layer])

    def callers_reading(self, name: str) -> set[nn.Module]:
        """The modules whose own code read the named parameter."""
        return {self.modules[m] for m in self.readers.callers_reading(self.parameters.index(name))}

    def regions(self, layer: DyT) -> list[tuple[Region, Region | None]]:
        """The weight and the bias of each product that reads a layer which can be folded."""
        return [
            (self._named(p.weights[0]), self._named(p.biases[0]) if p.biases else None)
            for p in self.of(layer).products
        ]

    def _named(self, region: core.Region) -> Region:
        name = self.parameters[region.parameter]
        return Region(name, region.start, tuple(region.shape), tuple(region.strides))
