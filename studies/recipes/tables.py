"""Rewrites the tables and pictures of docs/measurements/training.md from the files in results/."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import pictures
import records
from catalogue import CONTESTS, FAMILIES
from outcomes import Outcome, load

from dyt.common.files import write_text
from dyt.common.tables import Table, with_blocks

_PAGE = Path(__file__).resolve().parents[2] / "docs/measurements/training.md"
_WITH_NORMS = ("norm", "control")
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
    return Table(head, list(rows)).markdown()


def cell(outcome: Outcome, arm: str) -> str:
    group, digits = outcome.group(arm), outcome.study.measure.digits
    text = f"{group.overflowed} overflowed" if group.overflowed else f"{group.mean:.{digits}f}"
    if math.isfinite(group.deviation):
        text += f" ± {group.deviation:.{digits}f}"
    return text + (f", {group.saturated} saturated" if group.saturated else "")


def families(outcomes: dict[str, Outcome]) -> str:
    rows = []
    for outcome in (outcomes[name] for name in FAMILIES):
        study = outcome.study
        norm, published, auto = (cell(outcome, arm) for arm in study.arms[:3])
        control = cell(outcome, "control") if "control" in study.arms else ""
        rows.append([study.title, study.measure.name, norm, control, published, auto])
    return table(["model", "measure", "norm", "`dyt.control`", "published", "`auto`"], rows)


def _best(outcome: Outcome, arms: Sequence[str]) -> float:
    """Over these arms and all their rates."""
    sign = 1 if outcome.study.measure.higher_is_better else -1
    scores = (run["score"] for run in outcome.runs if run["arm"] in arms)
    return max((s for s in scores if s is not None), key=lambda s: sign * s, default=math.nan)


def contests(outcomes: dict[str, Outcome]) -> str:
    rows = []
    for name in (*CONTESTS, "long"):
        outcome = outcomes[name]
        measure, sizes = outcome.study.measure, outcome.header["setting"]
        control = _best(outcome, _WITH_NORMS)
        rates = sorted(factor for arm, factor in outcome.study.runs() if arm == "auto")
        groups = [outcome.group("auto", factor) for factor in rates]
        collapsed = sum(group.saturated + group.overflowed for group in groups)
        for arm in (arm for arm in outcome.study.arms if arm not in _WITH_NORMS):
            ours = _best(outcome, [arm])
            rows.append(
                [
                    outcome.study.title + ("" if arm == "auto" else f", {arm}"),
                    "{width} x {depth}, {steps:,} x {batch}".format(**sizes),
                    *(f"{score:.{measure.digits}f}" for score in (control, ours)),
                    f"{ours - control:+.{measure.digits}f}",
                    f"{collapsed} of {len(groups)}" if arm == "auto" else "",
                ]
            )
    head = ["model", "width x blocks, steps x batch", "control", "DyT", "difference", "collapsed"]
    return table(head, rows)


def _ablation(outcomes: dict[str, Outcome], arm: str) -> str:
    name = "llama" if arm in outcomes["llama"].study.arms else "ablations"
    return cell(outcomes[name], arm)


def squashes(outcomes: dict[str, Outcome]) -> str:
    rows = ([name, _ablation(outcomes, arm), paper] for arm, (name, paper) in _SQUASHES.items())
    return table(["layer", "nats a byte", "published for ViT-B, top-1"], rows)


def rewritten(page: str, outcomes: dict[str, Outcome]) -> str:
    makers = (contests, families, squashes)
    return with_blocks(page, {make.__name__: make(outcomes) for make in makers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=records.FOLDER, metavar="FOLDER")
    parser.add_argument("--page", type=Path, default=_PAGE, help="pictures go to ../images")
    arguments = parser.parse_args()
    try:
        outcomes = load(arguments.results)
        page = rewritten(arguments.page.read_text("utf-8"), outcomes)
        pictures.draw(outcomes, arguments.page.parents[1] / "images")
        write_text(arguments.page, page)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
