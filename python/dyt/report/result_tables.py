"""The results as tables of text, for the terminal and for the page."""

from __future__ import annotations

import math
from typing import Any

from dyt._core.measures import TITLES, distance
from dyt.common.tables import Table
from dyt.tasks.verdict import Verdict

STAGES = {
    "plain_swap": "plain swap",
    "calibrated": "calibrated",
    "earlier": "earlier",
    "distilled": "distilled",
    "int8": "int8",
}


def number(value: float | None) -> str:
    """A figure that was not finite is stored as None."""
    if value is None:
        return "undefined"
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.1e}"


def interval(ends: list[float] | None) -> str:
    return " to ".join(map(number, ends)) if ends else "unknown"


def quality_table(stages: dict[str, Any], *, is_brief: bool = False) -> Table:
    """A column for each stage of a conversion. The brief table has only the task's own measure."""
    last = list(stages.values())[-1]
    rows, notes = [], []
    for name, figures in last["measures"].items():
        if is_brief and name != last["measure"]:
            continue
        if name == "original_loss":
            notes.append(f"The original's loss is {number(figures['mean'])}.")
            continue
        each = [quality["measures"][name] for quality in stages.values()]
        rows.append([f"{TITLES[name]}, mean", *(number(x["mean"]) for x in each)])
        if name == last["measure"]:
            rows.append(["  its 95% interval", *(interval(x["interval"]) for x in each)])
            if any(x["worst"] is not None for x in each):
                rows.append(["  the worst example", *(number(x["worst"]) for x in each)])
    for name, quality in stages.items():
        if quality["examples"] < last["examples"]:
            notes.append(f"The {STAGES[name]} was given up after {quality['examples']} examples.")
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


def stress_table(verdict: Verdict) -> list[Table]:
    """None, if the task has no stress tests."""
    if (measure := verdict.stress_measure) is None:
        return []

    def harm(name: str) -> float:
        return math.inf if (x := verdict.stress[name]) is None else distance(measure, x)

    rows = [[name, number(value)] for name, value in verdict.stress.items()]
    note = f"The worst case is: {max(verdict.stress, key=harm)}."
    return [Table(["stress tests, at their worst", TITLES[measure]], rows, [note])]
