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
from dyt.report.result_tables import number

VERSION = 3
_HERE = Path(__file__).resolve().parent
_DIVERGENCES = ("float32", "float16", "bfloat16", "worst window", "longest", "one token")
Run = dict[str, Any]


def read(path: Path) -> Run:
    result: Run = json.loads(path.read_text("utf-8"))
    if result.get("version") != VERSION:
        sys.exit(f"{path} has version {result.get('version')}, and this script reads {VERSION}")
    return result


def method(run: Run) -> str:
    return f"{run['method']}, distilled {run['minutes']:g} min" if run["minutes"] else run["method"]


def language(runs: list[Run]) -> Iterator[list[str]]:
    for run in (run for run in runs if "windows" in run["figures"]):
        figures = run["figures"]
        cells = (number(figures[name]) for name in (*_DIVERGENCES, "worst token"))
        yield [run["model"], f"{figures['windows']:.0f}", *cells]


def others(runs: list[Run]) -> Iterator[list[str]]:
    for run in (run for run in runs if "windows" not in run["figures"]):
        figures = "; ".join(
            f"{name} {value:.0f}" if name.startswith("BLEU") else f"{name} {number(value)}"
            for name, value in run["figures"].items()
        )
        yield [run["model"], method(run), "yes" if run["has_data"] else "no", figures]


def costs(runs: list[Run]) -> Iterator[list[str]]:
    for run in runs:
        yield [
            run["model"],
            method(run) + ", own data" * run["has_data"],
            f"{run['cpu_seconds'] / 60:.1f}",
            f"{run['peak_bytes'] / 1e9:.1f}",
            f"{run['added_bytes'] / run['bytes']:.1%}",
            "{median:.2f} ({low:.2f}-{high:.2f})".format(**run["relative_time"]),
        ]


def front_ends(runs: list[Run]) -> Iterator[list[str]]:
    for run in runs:
        both = run["dyt"], run["dyt-onnx"]
        yield [
            run["model"],
            run["method"],
            *(f"{run['measure']} {each['mean']:.3f} ± {each['margin']:.3f}" for each in both),
            " / ".join(f"{each['seconds']:.0f}" for each in both),
            " / ".join(f"{each['peak_bytes'] / 1e9:.2f}" for each in both),
            *("{median:.2f} ({low:.2f}-{high:.2f})".format(**x) for x in run["speeds"].values()),
        ]


def rewritten(page: str, runs: list[Run], pairs: list[Run]) -> str:
    heads = {
        language: ["model", "windows", *_DIVERGENCES, "worst token"],
        others: ["model", "method", "own data", "result"],
        costs: ["model", "method", "CPU minutes", "peak GB", "larger file", "time of a pass"],
    }
    tables = {rows.__name__: Table(head, [*rows(runs)]) for rows, head in heads.items()}
    head = ["model", "method", "dyt", "dyt-onnx", "seconds", "peak GB", "speed at 1", "speed at 8"]
    tables["front ends"] = Table(head, [*front_ends(pairs)])
    return with_blocks(page, {name: table.markdown() for name, table in tables.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    page = _HERE.parents[1] / "docs/measurements/conversion.md"
    parser.add_argument("--page", type=Path, default=page)
    arguments = parser.parse_args()
    runs = [read(path) for path in arguments.results.glob("*.json")]
    runs.sort(
        key=lambda run: (run["model"].lower(), run["method"], run["minutes"], run["has_data"])
    )
    pairs = [read(path) for path in sorted(arguments.results.glob("front-ends/*.json"))]
    write_text(arguments.page, rewritten(arguments.page.read_text("utf-8"), runs, pairs))


if __name__ == "__main__":
    main()
