"""Rewrites the tables of docs/measurements/conversion.md from the files in results/."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dyt.common.files import write_text
from dyt.common.tables import Table, with_blocks
from dyt.report.tables import number

VERSION = 2
_HERE = Path(__file__).resolve().parent
_MEASURES = {
    "accuracy": "top-1 accuracy",
    "original_accuracy": "the original's",
    "agreement": "same top choice",
    "cosine": "mean cosine",
    "transcripts": "same transcript",
}
Run = dict[str, Any]


def read(path: Path) -> Run:
    result: Run = json.loads(path.read_text("utf-8"))
    if result.get("version") != VERSION:
        sys.exit(f"{path} has version {result.get('version')}, and this script reads {VERSION}")
    return result


def label(run: Run, dtype: str) -> str:
    kept = f", {run['kept']} norms kept" if run["kept"] else ""
    return f"{run['model']}{'' if dtype == 'float32' else f', {dtype}'}{kept}"


def language(runs: list[Run]) -> Iterator[list[str]]:
    """A set is named by its text and the length of its windows."""
    for run in (run for run in runs if run["stress"]):
        for dtype, sets in run["scores"].items():
            by_length: dict[str, list[dict[str, float]]] = {}
            for name, scores in sets.items():
                by_length.setdefault(name.rpartition(" ")[2], []).append(scores["divergence"])
            cells = [
                f"{number(sum(f['mean'] for f in each) / len(each))} "
                f"({number(max(f['worst'] for f in each))})"
                for each in by_length.values()
            ]
            worst = max(run["stress"], key=run["stress"].get)
            unusual = f"{run['stress'][worst]:.2f}, {worst}" if dtype == run["dtype"] else ""
            yield [label(run, dtype), *cells, unusual]


def others(runs: list[Run]) -> Iterator[list[str]]:
    for run in (run for run in runs if not run["stress"]):
        for name, scores in run["scores"][run["dtype"]].items():
            found = [key for key in _MEASURES if key in scores]
            figures = "; ".join(f"{_MEASURES[key]} {number(scores[key]['mean'])}" for key in found)
            yield [label(run, run["dtype"]), f"{name}, {scores['examples']}", figures]


def costs(runs: list[Run]) -> Iterator[list[str]]:
    for run in runs:
        distilled = f", {run['minutes']:g} minutes of distilling" if run["minutes"] else ""
        yield [
            label(run, run["dtype"]),
            run["method"] + distilled,
            f"{run['cpu_seconds'] / 60:.1f}",
            f"{run['added_bytes'] / 1e6:.0f}",
            "{median:.2f} ({low:.2f}-{high:.2f})".format(**run["relative_time"]),
        ]


def rewritten(page: str, runs: list[Run]) -> str:
    heads = {
        language: ["model", "32 tokens", "128 tokens", "longest", "worst unusual input"],
        others: ["model", "examples", "result"],
        costs: ["model", "method", "CPU minutes", "added MB", "time of a pass"],
    }
    tables = {rows.__name__: Table(head, [*rows(runs)]) for rows, head in heads.items()}
    return with_blocks(page, {name: table.markdown() for name, table in tables.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    page = _HERE.parents[1] / "docs/measurements/conversion.md"
    parser.add_argument("--page", type=Path, default=page)
    arguments = parser.parse_args()
    runs = [read(path) for path in arguments.results.glob("*.json")]
    runs.sort(key=lambda run: (run["model"].lower(), run["dtype"] != "float32", run["kept"]))
    write_text(arguments.page, rewritten(arguments.page.read_text("utf-8"), runs))


if __name__ == "__main__":
    main()
