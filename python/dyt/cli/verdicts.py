"""How `convert`, `eval` and `export` print a verdict, and end with it."""

from __future__ import annotations

import math
import textwrap

import typer

from dyt._core.measures import TITLES, distance
from dyt.cli.options import POOR_STATUS
from dyt.common.tables import Table, printable
from dyt.report.tables import number
from dyt.tasks.task import Sample
from dyt.tasks.verdict import Verdict

_WIDTH, _CHARACTERS_SHOWN = 100, 170
_MEANINGS = {
    "close": "On such data the converted model can stand in for the original.",
    "fair": "The converted model is near the original, but not equal to it. To bring it closer, "
    "pass its folder to dyt convert.",
    "poor": "A POOR model is not a substitute for its original. Convert with more --minutes "
    "or more --data, or --keep the norms that dyt rank names.",
    "undecided": "Test the model on your own task before you rely on it.",
}


def verdict_lines(verdict: Verdict) -> list[str]:
    meaning = _MEANINGS[verdict.name]
    if verdict.wanted_data:
        meaning = (
            f"To settle it, pass --data with a few hundred or more {verdict.wanted_data}. On new "
            "data, dyt eval scores more examples than dyt convert does."
        )
    return [f"The verdict is {verdict.name}: {verdict.reason}.", meaning]


def stress_table(verdict: Verdict) -> list[Table]:
    """None, if the task has no stress tests."""
    if (measure := verdict.stress_measure) is None:
        return []

    def harm(name: str) -> float:
        return math.inf if (x := verdict.stress[name]) is None else distance(measure, x)

    rows = [[name, number(value)] for name, value in verdict.stress.items()]
    note = f"The worst case is: {max(verdict.stress, key=harm)}."
    return [Table(["stress tests, at their worst", TITLES[measure]], rows, [note])]


def sample_lines(title: str, samples: list[Sample]) -> str:
    """Each input, with what the two models made of it under one another."""

    def wrapped(label: str, text: str) -> list[str]:
        text = printable(text.replace("\n", " ")[:_CHARACTERS_SHOWN])
        lines = textwrap.wrap(
            text, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label)
        )
        return lines or [label]

    lines = [title]
    for sample in samples:
        lines += wrapped("  ", sample.input)
        if sample.original or sample.converted:
            lines += wrapped("    original:  ", sample.original)
            lines += wrapped("    converted: ", sample.converted)
    return "\n".join(lines)


def exit_if_poor(verdict: str | None) -> None:
    if verdict == "poor":
        raise typer.Exit(POOR_STATUS)
