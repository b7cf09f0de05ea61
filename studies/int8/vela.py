"""Has Arm's Vela compiler estimate the cycles of the files of export.py on Ethos-U NPUs.

    pip install ethos-u-vela ai-edge-litert onnx-ir onnxruntime
    python studies/int8/vela.py FILES

The files need fixed sizes. The result goes to results/vela.json, for page.py.
"""

from __future__ import annotations

import csv
import importlib.metadata
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from litert import convert

VERSION = 1
NPUS = ("ethos-u85-256", "ethos-u85-1024", "ethos-u55-128")


def estimate(model: Path, npu: str) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "ethosu.vela", model, "--accelerator-config", npu, "--output-dir", folder]
        printed = subprocess.check_output([sys.executable, *map(str, command)], text=True)
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
    counts = {k.lower(): int(n) for k, n in re.findall(r"(CPU|NPU) operators = (\d+)", printed)}
    return {"cycles": round(float(summary["cycles_total"])), **counts}


def cosine(onnx: Path, tflite: Path) -> float:
    """Between the two files' tokens, on random ids. It shows that Vela gets the same model."""
    session, interpreter = onnxruntime.InferenceSession(onnx), Interpreter(str(tflite))
    shape = session.get_inputs()[0].shape
    feeds = {port.name: np.zeros(shape, np.int64) for port in session.get_inputs()}
    feeds["input_ids"] = np.random.default_rng(0).integers(1000, 10_000, shape)
    feeds["attention_mask"] += 1
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        values = feeds.get(port["name"], np.full(port["shape"], -127))
        interpreter.set_tensor(port["index"], values.astype(port["dtype"]))
    interpreter.invoke()
    (port,) = interpreter.get_output_details()
    ours = interpreter.get_tensor(port["index"]).astype(float) - port["quantization"][1]
    theirs = session.run(None, feeds)[0]
    return float((ours * theirs).sum() / np.linalg.norm(ours) / np.linalg.norm(theirs))


def main(files: Path) -> None:
    names = ("dyt", "original")
    for name in names:
        convert(files / f"{name}.onnx", files / f"{name}.tflite")
    result: dict[str, Any] = {
        "version": VERSION,
        "vela": importlib.metadata.version("ethos-u-vela"),
        "cosine": cosine(files / "dyt.onnx", files / "dyt.tflite"),
        "npus": {
            npu: {name: estimate(files / f"{name}.tflite", npu) for name in names} for npu in NPUS
        },
    }
    text = json.dumps(result, indent=1) + "\n"
    (Path(__file__).parent / "results/vela.json").write_text(text, "utf-8")
    print(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
