"""Rewrites the tables of the manual from the files in results/."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from dyt.report.tables import STAGES, number

VERSION = 1
START, END = "<!-- results -->", "<!-- end of results -->"
_HERE = Path(__file__).resolve().parent
# The mean that each run should reach, and on which measure.
_TARGETS = {
    ("sentence-transformers/all-MiniLM-L6-v2", 3): 0.95,
    ("sentence-transformers/all-MiniLM-L6-v2", 30): 0.99,
    ("distilbert/distilgpt2", 30): 0.10,
    ("HuggingFaceTB/SmolLM2-135M-Instruct", 30): 0.25,
}
_TITLES = {
    "cosine": "Cosine to the original's embedding",
    "loss_gap": "Loss above the original's, in nats a token",
    "divergence": "Divergence from the original, in nats a token",
}


def read(path: Path) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(path.read_text("utf-8"))
    if result.get("version") != VERSION:
        sys.exit(f"{path} has version {result.get('version')}, and this script reads {VERSION}")
    return result


def label(run: dict[str, Any], point: dict[str, Any]) -> str:
    if point["stage"] == "under_way":
        return f"{point['done']:.0%} through the {run['minutes']:g}-minute run"
    if point["stage"] == "distilled":
        return f"**{run['minutes']:g} minutes** ({point['steps']:,} steps)"
    return STAGES[point["stage"]]


def table(runs: list[dict[str, Any]], measure: str) -> list[str]:
    """The longest run gives the baselines and the points on the way; the others, their ends."""
    longest = runs[-1]
    rows = [(longest, point) for point in longest["points"][:2]]
    rows += [(run, run["points"][-1]) for run in runs[:-1] if run["minutes"]]
    rows += [(longest, point) for point in longest["points"][2:]]
    sets = list(longest["examples"])
    lines = [f"{_TITLES[measure]}: the mean, and in brackets the worst example.", ""]
    lines += ["| | " + " | ".join(sets) + " |", "| --- " * (len(sets) + 1) + "|"]
    for run, point in rows:
        figures = (point["sets"].get(name, {}).get(measure) for name in sets)
        cells = (f"{number(f['mean'])} ({number(f['worst'])})" if f else "" for f in figures)
        lines.append(f"| {label(run, point)} | " + " | ".join(cells) + " |")
    if measure == "loss_gap":
        losses = (longest["points"][0]["sets"][name]["original_loss"]["mean"] for name in sets)
        lines.append("| the original's own loss | " + " | ".join(map(number, losses)) + " |")
    return [*lines, ""]


def target(run: dict[str, Any]) -> list[str]:
    goal = _TARGETS.get((run["model"], run["minutes"]))
    if goal is None:
        return []
    met: list[str] = []
    missed: list[str] = []
    for name, scores in run["points"][-1]["sets"].items():
        mean = scores["cosine" if "cosine" in scores else "loss_gap"]["mean"]
        reached = mean is not None and (mean >= goal if "cosine" in scores else mean <= goal)
        (met if reached else missed).append(name)
    outcome = "met on every set" if not missed else "missed on every set"
    if met and missed:
        outcome = f"met on {'; '.join(met)}, and missed on {'; '.join(missed)}"
    return [f"The target of {goal:.2f} in {run['minutes']:g} minutes is {outcome}.", ""]


def section(runs: list[dict[str, Any]]) -> list[str]:
    longest = runs[-1]
    lines = [f"### {longest['model']}", ""]
    for measure in _TITLES:
        if measure in longest["points"][0]["sets"]["held-out"]:
            lines += table(runs, measure)
    for run in runs:
        lines += target(run)
    examples = "; ".join(f"{name}: {count}" for name, count in longest["examples"].items())
    machine = "{processor}, {threads} threads, {device}, {products} products, torch {torch}"
    return [
        *lines,
        f"Examples in {examples}. Measured on {machine.format(**longest['setting'])}.",
        "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    parser.add_argument(
        "--page", type=Path, default=_HERE.parents[1] / "docs/guides/convert-a-trained-model.md"
    )
    arguments = parser.parse_args()

    models: dict[str, list[dict[str, Any]]] = {}
    for run in map(read, sorted(arguments.results.glob("*.json"), key=lambda p: p.name.lower())):
        models.setdefault(run["model"], []).append(run)
    lines = [""]
    for runs in models.values():
        lines += section(sorted(runs, key=lambda run: run["minutes"]))
    before, _, rest = arguments.page.read_text("utf-8").partition(START)
    if END not in rest:
        sys.exit(f"{arguments.page} needs the lines {START} and {END}")
    arguments.page.write_text(
        before + "\n".join([START, *lines, END]) + rest.partition(END)[2], "utf-8"
    )


if __name__ == "__main__":
    main()
