"""Rewrites the tables of docs/measurements/int8.md from the files in results/."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from dyt._core.measures import TITLES
from dyt.bench.results import format_speedup, format_time
from dyt.common.files import write_text
from dyt.common.tables import Table, with_blocks
from dyt.common.timing import Estimate

_HERE = Path(__file__).resolve().parent
_PEERS = {"original": "the original", "runtime": "the runtime's own", "float32": "float32"}
_TOOLCHAINS = {
    "float32": "PyTorch, float32",
    "runtime": "ONNX Runtime's own quantiser, products alone",
    "qdq": "QDQ file",
    "litert": "`.tflite` file",
    "rknn": "RKNN, default calibration",
    "rknn-kl": "RKNN, `kl_divergence`",
}
Run = dict[str, Any]


def _title(run: Run) -> str:
    return str(run["model"].partition(".")[0])


def quality(runs: list[Run]) -> Table:
    rows = [
        [
            f"{_title(run)}: {run['measure']}",
            title,
            *(
                f"{found[name]['score']:.1f}" if name in found else ""
                for name in ("original", "dyt")
            ),
        ]
        for run in runs
        for toolchain, title in _TOOLCHAINS.items()
        if (found := run["scores"].get(toolchain))
    ]
    return Table(["model", "run as", "original", "dyt"], rows)


def placement(runs: list[Run]) -> Table:
    rows = []
    for run in runs:
        for toolchain, chip in (("litert", "Ethos-U85-256"), ("rknn", "RV1106")):
            if len(found := run["scores"].get(toolchain, {})) == 2:
                both = found["original"], found["dyt"]
                cycles = (f"{x['cycles'] / 1e6:.1f}" if "cycles" in x else "" for x in both)
                rows.append([_title(run), chip, *(str(x["on_cpu"]) for x in both), *cycles])
    titles = (f"{what}, {who}" for what in ("on the CPU", "cycles") for who in ("original", "dyt"))
    return Table(["model", "NPU", *titles], rows)


def progress(runs: list[Run]) -> Table:
    rows = [
        [
            _title(run),
            TITLES[run["held_out_measure"]],
            "; ".join(f"{point['steps']:,}: {point['mean']:.3f}" for point in run["history"]),
        ]
        for run in runs
    ]
    return Table(["model", "measure", "after so many steps"], rows)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    parser.add_argument("--page", type=Path, default=_HERE.parents[1] / "docs/measurements/int8.md")
    given = parser.parse_args()
    results = {path.stem: json.loads(path.read_bytes()) for path in given.results.glob("*.json")}
    tables = {"speed": speed(results.pop("speed"))}
    runs = [results[name] for name in sorted(results)]
    tables |= {table.__name__: table(runs) for table in (quality, placement, progress)}
    blocks = {name: table.markdown() for name, table in tables.items()}
    write_text(given.page, with_blocks(given.page.read_text("utf-8"), blocks))


if __name__ == "__main__":
    main()
