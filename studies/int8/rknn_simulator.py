"""Has rknn-toolkit2 calibrate a float ONNX file for the RV1106, and runs it in its simulator.

    rknn.sh FILE.onnx CALIBRATION.npz TEST.npz OUTPUTS.npz ALGORITHM

The archives have an array for each input, with the examples on the first axis. It runs in an
environment of its own, which has no dyt.
"""

from __future__ import annotations

import collections
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from rknn.api import RKNN


def main(file: str, calibration: str, test: str, outputs: str, algorithm: str) -> None:
    names = [each.name for each in onnx.load(file).graph.input]
    examples, tests = ([np.load(path)[name] for name in names] for path in (calibration, test))
    with tempfile.TemporaryDirectory() as folder:
        lines, log = [], Path(folder, "log.txt")
        for row in range(len(examples[0])):
            paths = [f"{folder}/{name}-{row}.npy" for name in names]
            for path, values in zip(paths, examples, strict=True):
                np.save(path, values[row : row + 1])
            lines.append(" ".join(paths) + "\n")
        Path(folder, "list.txt").write_text("".join(lines))

        toolkit = RKNN(verbose=True, verbose_file=str(log))
        toolkit.config(target_platform="rv1106", quantized_algorithm=algorithm)
        if toolkit.load_onnx(file) or toolkit.build(True, f"{folder}/list.txt"):
            sys.exit("rknn-toolkit2 refused the file")
        toolkit.init_runtime()
        found = [
            toolkit.inference([x[row : row + 1] for x in tests], data_format="nchw")[-1]
            for row in range(len(tests[0]))
        ]
        places = re.findall(r"\b\d+ +(\w+) +[A-Z0-9]+ +(CPU|NPU) ", log.read_text())
    if not places:
        sys.exit("its log does not say where the operators run")
    ends = ("InputOperator", "OutputOperator")
    on_cpu = collections.Counter(x for x, place in places if place == "CPU" and x not in ends)
    np.savez(outputs, outputs=np.concatenate(found), on_cpu=json.dumps(on_cpu))


if __name__ == "__main__":
    main(*sys.argv[1:])
