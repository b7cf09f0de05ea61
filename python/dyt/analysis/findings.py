"""The result of readers.py: which layers read each DyT's output, and what prevents a fold."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import nn

from dyt.analysis.regions import Region
from dyt.layer import DyT


@dataclass(frozen=True)
class Product:
    """A linear map over all the channels of a DyT's output, in their order."""

    layer: DyT
    weights: tuple[Region, ...]  # outputs x inputs (x kernel); one for each parameter it lies in
    biases: tuple[Region, ...] | None  # None if the map has no bias
    caller: nn.Module


@dataclass
class Findings:
    """The readers of each DyT's output and of each parameter, over one or more forward passes."""

    epsilon: float  # of the narrowest dtype that was computed in
    # For each layer that ran, the modules whose own code held its output.
    holders: dict[DyT, set[nn.Module]] = field(default_factory=dict)
    obstacles: dict[DyT, str] = field(default_factory=dict)
    products: dict[DyT, dict[Product, None]] = field(default_factory=dict)
    # For each call of a layer with a bias: the output's size before it is added, over that after.
    cancellations: dict[DyT, list[float]] = field(default_factory=dict)
    # By parameter: each read of it, and the product that it was for, if any.
    uses: dict[str, set[tuple[Region, Product | None]]] = field(default_factory=dict)
    readers: dict[str, set[nn.Module]] = field(default_factory=dict)  # whose code made those reads
    operands: set[int] = field(default_factory=set)  # the ids of parameters that took any part

    @property
    def tolerance(self) -> float:
        """The relative change in an output that rounding may cause: half the dtype's digits."""
        return math.sqrt(self.epsilon)
