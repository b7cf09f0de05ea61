"""What a model's integer form needs besides its weights, and how that is stored."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from dyt.integer.boosts import Boost
from dyt.integer.grids import Range


@dataclass(frozen=True)
class Scales:
    """Each entry is named after a node of the model's trace."""

    boosts: dict[str, Boost] = field(default_factory=dict)
    ranges: dict[str, Range] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        boosts = {
            name: {"factor": boost.factor.tolist(), "gain": boost.gain.tolist()}
            for name, boost in self.boosts.items()
        }
        return {
            "ranges": {k: found._asdict() for k, found in self.ranges.items()},
            "boosts": boosts,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Scales:
        """Raises ValueError, KeyError, TypeError or AttributeError if it is damaged."""
        ranges = {name: Range(**found) for name, found in stored["ranges"].items()}
        boosts = {
            name: Boost(*(torch.tensor(boost[key], dtype=torch.float32) for key in Boost._fields))
            for name, boost in stored["boosts"].items()
        }
        for step, zero, bits in ranges.values():
            if not (0 < step < math.inf and bits in (8, 16) and zero in range(2**bits)):
                raise ValueError("a range is impossible")
        if not all((f >= 1).all() and (f * gain).isfinite().all() for f, gain in boosts.values()):
            raise ValueError("a boost is impossible")
        return cls(boosts, ranges)
