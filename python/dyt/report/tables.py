"""The results as tables of text, for the terminal and for the page."""

from __future__ import annotations

from typing import Any

from dyt.common.tables import Table

STAGES = {
    "plain_swap": "plain swap",
    "calibrated": "calibrated",
    "earlier": "earlier",
    "distilled": "distilled",
    "int8": "int8",
}
MEASURES = {
    "cosine": "cosine to the original",
    "divergence": "divergence, nats",
    "agreement": "same top choice",
    "loss": "loss, nats",
    "loss_gap": "loss above the original's",
    "relative_error": "relative error",
}


def number(value: float | None) -> str:
    """A figure that was not finite is stored as None."""
    if value is None:
        return "overflow"
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.1e}"


def interval(ends: list[float] | None) -> str:
    return " to ".join(map(number, ends)) if ends else "unknown"


def quality_table(stages: dict[str, Any]) -> Table:
    last = list(stages.values())[-1]
    rows = [
        [f"{title}, {figure}", *(number(q["measures"][name][figure]) for q in stages.values())]
        for name, title in MEASURES.items()
        if name in last["measures"]
        for figure in ("mean", "worst")
    ]
    ends = (interval(q["measures"][last["measure"]]["interval"]) for q in stages.values())
    rows.insert(1, ["  its 95% interval", *ends])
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
