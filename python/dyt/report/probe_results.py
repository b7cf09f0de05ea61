"""What `dyt.probe` returns, and its tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from torch import Tensor

from dyt.common.tables import Table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Saturation:
    """One DyT, over all tokens that are not padding."""

    name: str
    alpha: float  # the mean, if there is one for each channel
    tokens: int
    std: float  # of the input
    saturated: float  # the share of elements with |alpha * x + shift| > 2
    peak: float  # the largest |alpha * x + shift|


@dataclass(frozen=True)
class SquashFit:
    """The least-squares `gain * squash(alpha * x) + offset`."""

    alpha: float
    gain: float
    offset: float
    error: float  # as a share of the output's variance
    saturated: float  # the share of elements with |alpha * x| > 2
    bend: float  # the share of the curve's variance that no straight line explains


@dataclass(frozen=True)
class ExtremeChannel:
    channel: int
    peak: float
    rms: float


@dataclass(frozen=True)
class Sample:
    """A few whole tokens to draw: the one with the largest input, and others taken at random."""

    x: Tensor
    y: Tensor
    token_ids: list[int | None]  # from the batch's input_ids, where they line up
    positions: list[int]


@dataclass(frozen=True)
class NormCurve:
    """One norm's output, before its weight and bias, against its input."""

    name: str
    kind: str
    role: str
    width: int
    tokens: int
    std: float  # of the input
    line_slope: float
    line_offset: float
    line_error: float
    fits: dict[str, SquashFit]
    sigma: dict[str, float]  # over tokens: "min", "p05", "median", "p95" and "max"
    extreme_channels: list[ExtremeChannel]
    sample: Sample = field(repr=False, compare=False)

    @property
    def alpha(self) -> float:
        return self.fits["tanh"].alpha

    @property
    def inverse_std(self) -> float:
        return 1 / self.std if self.std > 0 else 0.0


@dataclass(frozen=True)
class Probe(Sequence[NormCurve]):
    """The curves in order of execution. It prints as a table."""

    norms: list[NormCurve]
    skipped: dict[str, str]  # the norms with no curve, and why
    dyts: dict[str, Saturation] = field(default_factory=dict)

    @overload
    def __getitem__(self, index: int | str) -> NormCurve: ...
    @overload
    def __getitem__(self, index: slice) -> list[NormCurve]: ...
    def __getitem__(self, index: int | str | slice) -> NormCurve | list[NormCurve]:
        if isinstance(index, str):
            return {norm.name: norm for norm in self.norms}[index]
        return self.norms[index]

    def __len__(self) -> int:
        return len(self.norms)

    def __str__(self) -> str:
        return "\n\n".join(map(str, probe_tables(self)))

    def to_dict(self) -> dict[str, Any]:
        """Everything but the samples, ready for `json.dump`."""
        norms = [
            {"alpha": norm.alpha, "inverse_std": norm.inverse_std, **dataclasses.asdict(norm)}
            for norm in self.norms
        ]
        return {
            "version": FORMAT_VERSION,
            "norms": [{k: v for k, v in norm.items() if k != "sample"} for norm in norms],
            "skipped": self.skipped,
            "dyts": [dataclasses.asdict(layer) for layer in self.dyts.values()],
        }


def probe_tables(probe: Probe) -> list[Table]:
    tables = ((probe.norms, probe_table), (probe.dyts, saturation_table))
    return [table(probe) for rows, table in tables if rows]


def saturation_table(probe: Probe) -> Table:
    rows = [
        [name, f"{x.alpha:.3g}", f"{x.std:.3g}", f"{x.saturated:.2%}", f"{x.peak:.3g}"]
        for name, x in probe.dyts.items()
    ]
    note = "saturated: the share of inputs with |alpha * x + shift| > 2. peak: its largest value."
    return Table(["DyT", "alpha", "input's std", "saturated", "peak"], rows, ["", note])


def probe_table(probe: Probe) -> Table:
    header = ["norm", "alpha", "1/std", "line", *probe[0].fits, "bend", "sat.", "sigma", "channels"]
    rows = []
    for norm in probe.norms:
        tanh, median = norm.fits["tanh"], norm.sigma["median"] or 1
        spread = "/".join(f"{norm.sigma[key] / median:.3g}" for key in ("p05", "p95", "max"))
        rows.append(
            [
                norm.name,
                f"{tanh.alpha:.3g}",
                f"{norm.inverse_std:.3g}",
                f"{norm.line_error:.3f}",
                *(f"{fit.error:.3f}" for fit in norm.fits.values()),
                f"{tanh.bend:.3f}",
                f"{tanh.saturated:.2%}",
                spread,
                ",".join(str(extreme.channel) for extreme in norm.extreme_channels[:3]),
            ]
        )
    notes = [
        "",
        "alpha: of the fitted tanh. line, tanh, ...: each fit's error, as a share of the variance.",
        "bend: 0 for a straight line, up to 1. sat.: the share of inputs with |alpha * x| > 2.",
        "sigma: 5th percentile/95th/largest over tokens, in medians. channels: the most extreme.",
        *(f"No curve for {name}: {reason}." for name, reason in probe.skipped.items()),
    ]
    return Table(header, rows, notes)
