"""Rewrites the tables of docs/measurements/int8.md from the files in results/."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from dyt.bench.results import format_speedup, format_time
from dyt.common.files import write_text
from dyt.common.tables import Table, with_blocks
from dyt.common.timing import Estimate

_HERE = Path(__file__).resolve().parent
_CONTENDERS = ("original", "original, int8", "dyt", "dyt, int8")
_PEERS = {"original": "the original", "runtime": "the runtime's own", "float32": "float32"}


def quality(runs: list[dict[str, Any]]) -> Table:
    rows = [
        [
            f"{run['model']}{'' if run['int8'] else ', no `--int8`'}, {run['steps']:,} steps",
            measure,
            *(f"{scores[name]:.3f}" for name in _CONTENDERS),
        ]
        for run in sorted(runs, key=lambda run: (run["model"].lower(), not run["int8"]))
        for measure, scores in run["scores"].items()
    ]
    return Table(["model", "measure", *_CONTENDERS], rows)


def speed(result: dict[str, Any]) -> Table:
    rows = [
        [
            row["case"].replace(" ", ""),
            format_time(Estimate(**row["microseconds"]["dyt"]), 1000),
            *(format_speedup(Estimate(**row["speedups"][name])) for name in _PEERS),
        ]
        for row in result["rows"]
    ]
    return Table(["case", "dyt", *(f"over {title}" for title in _PEERS.values())], rows)


def cycles(result: dict[str, Any]) -> Table:
    rows = []
    for npu, found in result["npus"].items():
        theirs, ours = (found[name]["cycles"] / 1e6 for name in ("original", "dyt"))
        left = f"{found['dyt']['cpu']} of {found['dyt']['cpu'] + found['dyt']['npu']}"
        rows.append([npu, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}", left])
    return Table(["NPU", "original", "dyt", "speed-up", "operators left to the CPU"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    parser.add_argument("--page", type=Path, default=_HERE.parents[1] / "docs/measurements/int8.md")
    given = parser.parse_args()
    results = {path.stem: json.loads(path.read_bytes()) for path in given.results.glob("*.json")}
    tables = {"speed": speed(results.pop("speed")), "cycles": cycles(results.pop("vela"))}
    tables["quality"] = quality(list(results.values()))
    blocks = {name: table.markdown() for name, table in tables.items()}
    write_text(given.page, with_blocks(given.page.read_text("utf-8"), blocks))


if __name__ == "__main__":
    main()
