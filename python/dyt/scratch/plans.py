"""What a conversion will do, as data and as a table, and the warnings about a user's choices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from dyt.common.tables import Table
from dyt.edits.scaled_parameters import Place
from dyt.model.measuring import Pass
from dyt.model.norms import Norm
from dyt.model.tracing import OFF_STREAM

_LEAST_STREAM_GAIN = 0.05
_LARGE_STREAM_RMS = 4.0


@dataclass(frozen=True)
class Row:
    """One norm: either its starting values, or the reason why it is left alone."""

    name: str
    kind: str
    role: str
    alpha: float | None
    weight: float | None  # None where the layer has no weight, or keeps its trained one
    reason: str | None
    norm: Norm = field(repr=False)
    gain: float = 1.0  # the constant that stands in for the weight of a layer that has none
    alpha_step: float | None = None  # as DyT's
    output: float = 1.0  # the rms that the DyT is started to hand on, where the recipe sets that


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `dyt.plan`. It iterates over one row a norm, and prints as a table."""

    recipe: str  # as `recipe=` takes it
    rows: tuple[Row, ...]
    embedding_scales: dict[str, float | None]  # by table; None leaves it to the first pass
    parameter_scales: dict[Place, float | None]  # for positions that no table's lookup gives
    notes: tuple[str, ...]
    warnings: tuple[str, ...]  # of values that the user chose; `convert` issues these
    passes: tuple[Pass, ...] = ()  # on which the start of "auto" is checked
    amplification: float = 1.0  # of noise by that start, as a multiple of the norms'

    @property
    def taken(self) -> list[Row]:
        return [row for row in self.rows if row.reason is None]

    @property
    def on_stream(self) -> list[str]:
        """The names of the new layers that read the residual stream."""
        return [row.name for row in self.taken if row.role not in OFF_STREAM]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        lines = ["", f"{len(self.taken)} of {len(self)} norms become DyT. Recipe: {self.recipe}."]
        for name, scale in (*self.embedding_scales.items(), *self.parameter_scales.items()):
            start = "set at the first forward pass" if scale is None else f"starting at {scale:.3g}"
            lines.append(f"The output of {name} gets a learned scale, {start}.")
        lines += [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)]
        header = ("name", "kind", "role", "alpha_0", "weight_0")
        return str(Table(header, [*map(_cells, self.rows)], lines, numeric=False))


def _cells(row: Row) -> tuple[str, ...]:
    if row.reason is not None:
        return row.name, row.kind, row.role, f"left alone: {row.reason}"
    unset = "none" if row.norm.weight is None else "kept"
    if row.gain != 1:
        unset = f"{row.gain:.3g}, constant"
    weight = unset if row.weight is None else f"{row.weight:.3g}"
    return row.name, row.kind, row.role, f"{row.alpha:.3g}", weight


def language_cautions(*, has_global_alpha: bool, embedding_rms: float) -> Iterator[str]:
    if has_global_alpha:
        yield (
            "one global alpha_0 is the known way for a language model to fail; use recipe='auto' "
            "or 'llm', which set it by role and width"
        )
    if embedding_rms > _LARGE_STREAM_RMS:
        yield (
            f"the scaled embeddings have rms {embedding_rms:.3g}, which saturates DyT; initialise "
            "them with std 0.02, as the recipe assumes, or use recipe='auto'"
        )


def post_norm_cautions(rows: list[Row]) -> Iterator[str]:
    """Warns if the user's alpha would make the signal fade through a stack of post-norms."""
    slopes = [row.alpha for row in rows if row.role == "post_norm" and row.alpha is not None]
    if (gain := math.prod(slopes)) < _LEAST_STREAM_GAIN:
        yield (
            f"the {len(slopes)} post-norm layers multiply the signal by {gain:.0e} in all; leave "
            "their alpha to the recipe, which keeps the signal's size"
        )
