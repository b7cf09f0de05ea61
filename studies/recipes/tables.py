"""Rewrites the tables and pictures of docs/measurements/training.md from the files in results/."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import pictures
import records
from catalogue import FAMILIES, STARTS
from outcomes import Outcome, load

_PAGE = Path(__file__).resolve().parents[2] / "docs/measurements/training.md"
# ViT-B's top-1 accuracy in the papers, where LayerNorm has 82.3.
_SQUASHES = {
    "auto": ("tanh", "82.5"),
    "erf": ("erf", "82.8"),
    "hardtanh": ("hardtanh", "82.2"),
    "sigmoid": ("sigmoid", "81.6"),
    "isru": ("isru", ""),
    "identity": ("identity, unbounded", "diverges"),
    "alpha fixed": ("tanh, alpha fixed", "81.1 with no alpha"),
}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def cell(outcome: Outcome, arm: str, factor: float = 1.0) -> str:
    group, digits = outcome.group(arm, factor), outcome.study.measure.digits
    text = f"{group.overflowed} overflowed" if group.overflowed else f"{group.mean:.{digits}f}"
    if math.isfinite(group.deviation):
        text += f" ± {group.deviation:.{digits}f}"
    return text + (f", {group.saturated} saturated" if group.saturated else "")


def rival_cells(outcome: Outcome, factor: float = 1.0) -> list[str]:
    return [cell(outcome, arm, factor) for arm in outcome.study.arms[:3]]


def verdict(outcome: Outcome) -> str:
    measure, target = outcome.study.measure, outcome.study.target
    norm, _, auto = outcome.rivals()
    gap = auto.mean - norm.mean
    text = f"{gap:+.{measure.digits}f}"
    if target is None:
        return f"{text}; no target"
    allowed = target.margin
    if target.is_share:
        text, allowed = f"{gap / norm.mean:+.1%}", allowed * norm.mean
    if target.allows_deviation:
        allowed = max(allowed, norm.deviation)
    is_met = (-gap if measure.higher_is_better else gap) <= allowed
    if target.must_be_stable:
        groups = (outcome.group("auto", factor) for factor in (1.0, *outcome.study.other_rates))
        is_met &= not any(group.saturated or group.overflowed for group in groups)
    return f"{text}; {'met' if is_met else '**missed**'}"


def families(outcomes: dict[str, Outcome]) -> str:
    rows = (
        [
            outcome.study.title,
            outcome.study.data,
            outcome.study.measure.name,
            *rival_cells(outcome),
            verdict(outcome),
        ]
        for name, outcome in outcomes.items()
        if name in FAMILIES
    )
    return table(["model", "data", "measure", "norm", "published", "`auto`", "gap, target"], rows)


def rates(outcomes: dict[str, Outcome]) -> str:
    rows = (
        [
            outcome.study.title,
            f"{outcome.header['setting']['rate'] * factor:g}",
            *rival_cells(outcome, factor),
        ]
        for outcome in outcomes.values()
        if outcome.study.other_rates
        for factor in sorted([1.0, *outcome.study.other_rates])
    )
    return table(["model", "rate", "norm", "published", "`auto`"], rows)


def controls(outcomes: dict[str, Outcome]) -> str:
    rows = (
        [outcome.study.title, arm, cell(outcome, arm)]
        for name, outcome in outcomes.items()
        if name in FAMILIES
        for arm in outcome.study.arms[3:]
    )
    return table(["model", "arm", "result"], rows)


def _ablation(outcomes: dict[str, Outcome], arm: str) -> str:
    name = "llama" if arm in outcomes["llama"].study.arms else "ablations"
    return cell(outcomes[name], arm)


def squashes(outcomes: dict[str, Outcome]) -> str:
    rows = ([name, _ablation(outcomes, arm), paper] for arm, (name, paper) in _SQUASHES.items())
    return table(["layer", "nats a byte", "published for ViT-B, top-1"], rows)


def recipes(outcomes: dict[str, Outcome]) -> str:
    low = outcomes["low-rate"]
    rows = ([arm, _ablation(outcomes, arm), cell(low, arm)] for arm in STARTS)
    both = (outcome.header["setting"]["rate"] for outcome in (outcomes["llama"], low))
    return table(["start", *(f"nats a byte at rate {rate:g}" for rate in both)], rows)


def settings(outcomes: dict[str, Outcome]) -> str:
    sizes = ("width", "depth", "batch", "steps", "rate")
    rows = (
        [
            f"`{name}`",
            *(f"{outcome.header['setting'][size]:g}" for size in sizes),
            str(len(outcome.runs)),
            str(max(run["seconds"] for run in outcome.runs)),
        ]
        for name, outcome in outcomes.items()
    )
    machines = {"{processor}, torch {torch}".format(**o.header) for o in outcomes.values()}
    head = ["study", "width", "blocks", "batch", "steps", "rate", "runs", "longest run, s"]
    return f"{table(head, rows)}\n\nMeasured on one core of an {' and '.join(sorted(machines))}."


def rewritten(page: str, outcomes: dict[str, Outcome]) -> str:
    for make in (families, rates, controls, squashes, recipes, settings):
        start, end = f"<!-- {make.__name__} -->", "<!-- end -->"
        before, _, rest = page.partition(start)
        if not re.match(rf"((?!<!--).)*{end}", rest, re.DOTALL):
            raise ValueError(f"the page needs the lines {start} and {end}")
        page = f"{before}{start}\n\n{make(outcomes)}\n\n{end}{rest.partition(end)[2]}"
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=records.FOLDER, metavar="FOLDER")
    parser.add_argument("--page", type=Path, default=_PAGE, help="pictures go to images/ beside it")
    arguments = parser.parse_args()
    try:
        outcomes = load(arguments.results)
        page = rewritten(arguments.page.read_text("utf-8"), outcomes)
        pictures.draw(outcomes, arguments.page.parent / "images")
        arguments.page.write_text(page, "utf-8")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
