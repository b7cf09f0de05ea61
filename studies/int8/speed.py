"""Times the files of `score.py --in qdq runtime --files FILES`, for a text model, in ONNX Runtime.

    python studies/int8/speed.py FILES

The result goes to results/speed.json, for page.py.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pathlib import Path

import onnxruntime
import torch

from dyt.bench import peers
from dyt.bench.results import as_json, compare
from dyt.common.files import write_json
from dyt.common.timing import Job

ROUNDS = 61
_FILES = {
    "dyt": "dyt-qdq",
    "original": "original-qdq",
    "runtime": "original-runtime",
    "float32": "original-float32",
}
_SHAPES = ((1, 16), (1, 128), (8, 128))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", type=Path)
    parser.add_argument("--longest", type=int, default=128)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    given = parser.parse_args()
    sessions = {
        name: onnxruntime.InferenceSession(given.files / f"{file}.onnx", peers.onnx_options())
        for name, file in _FILES.items()
    }
    speedups = {name: ("dyt", [name]) for name in list(sessions)[1:]}
    rows = []
    for batch, length in _SHAPES:
        ones = torch.ones(batch, min(length, given.longest), dtype=torch.int64).numpy()
        feeds = {port.name: ones for port in sessions["dyt"].get_inputs()}
        jobs: dict[str, Job] = {
            name: functools.partial(session.run, None, feeds) for name, session in sessions.items()
        }
        row = compare("int8", f"{batch} x {ones.shape[1]}", torch.uint8, jobs, speedups, ROUNDS)
        rows.append(dataclasses.replace(row, dtype="int8"))
        print(row.table(), end="\n\n")
    write_json(given.results / "speed.json", as_json(rows))


if __name__ == "__main__":
    main()
