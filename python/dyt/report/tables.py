"""The results as tables of text, for the terminal and for the page."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dyt.trained.probing import Probe

STAGES = {"plain_swap": "plain swap", "calibrated": "calibrated", "distilled": "distilled"}
_MEASURES = {
    "cosine": "cosine to the original",
    "divergence": "divergence, nats",
    "agreement": "same top choice",
    "loss": "loss, nats",
    "loss_gap": "loss above the original's",
    "relative_error": "relative error",
}


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __str__(self) -> str:
        """The first column is set to the left, and the others to the right."""
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return "\n".join([*lines, *map(printable, self.notes)])


def number(value: float | None) -> str:
    """A figure that was not finite is stored as None."""
    if value is None:
        return "overflow"
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.1e}"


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


def quality_table(stages: dict[str, Any]) -> Table:
    last = list(stages.values())[-1]
    rows = [
        [f"{title}, {figure}", *(number(q["measures"][name][figure]) for q in stages.values())]
        for name, title in _MEASURES.items()
        if name in last["measures"]
        for figure in ("mean", "worst")
    ]
    if last["kappa"] is not None:
        rows.append(["same top choice, kappa", *(number(q["kappa"]) for q in stages.values())])
    notes = []
    if "original_loss" in last["measures"]:
        notes.append(f"The original's loss is {number(last['measures']['original_loss']['mean'])}.")
    return Table(
        [f"{last['examples']} held-out examples", *map(STAGES.__getitem__, stages)], rows, notes
    )


def timing_table(timing: dict[str, Any]) -> Table:
    def row(name: str, times: dict[str, Any]) -> list[str]:
        cells = [
            f"{t['median'] * 1e6:,.0f} "
            + (f"± {(t['q3'] - t['q1']) * 5e5:,.0f}" if t["q3"] > t["q1"] else "(one run)")
            for t in (times["norm"], times["dyt"])
        ]
        return [name, *cells, f"{times['norm']['median'] / times['dyt']['median']:.2f}"]

    rows = [row(layer["name"], layer) for layer in timing["layers"]]
    shape = " x ".join(map(str, timing["layers"][0]["shape"]))
    note = (
        f"Medians of interleaved runs, ± half the interquartile range; the first layer's input is "
        f"{shape}, on {timing['threads']} threads."
    )
    header = ["microseconds a pass", "original", "DyT", "speed-up"]
    return Table(header, [*rows, row("whole model", timing["whole"])], [note])
