"""A probe's results as tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dyt.common.tables import Table

if TYPE_CHECKING:
    from dyt.post_training.probing import Probe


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
