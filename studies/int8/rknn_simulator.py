"""Has rknn-toolkit2 calibrate a float ONNX file for the RV1106, and runs it in its simulator.

    rknn.sh FILE.onnx CALIBRATION.npz TEST.npz OUTPUTS.npy ALGORITHM

The archives have an array for each input, with the examples on the first axis. It runs in an
environment of its own, which has no dyt.
"""

from __future__ import annotations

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
        lines = []
        for row in range(len(examples[0])):
            paths = [f"{folder}/{name}-{row}.npy" for name in names]
            for path, values in zip(paths, examples, strict=True):
                np.save(path, values[row : row + 1])
            lines.append(" ".join(paths) + "\n")
        Path(folder, "list.txt").write_text("".join(lines))

        toolkit = RKNN(verbose=True)  # which prints where each operator runs
        toolkit.config(target_platform="rv1106", quantized_algorithm=algorithm)
        if toolkit.load_onnx(file) or toolkit.build(True, f"{folder}/list.txt"):
            sys.exit("rknn-toolkit2 refused the file")
        toolkit.init_runtime()
        found = [
            toolkit.inference([x[row : row + 1] for x in tests], data_format="nchw")[-1]
            for row in range(len(tests[0]))
        ]
    np.save(outputs, np.concatenate(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
