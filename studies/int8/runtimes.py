"""Runs a file in a toolchain. Each function returns the last output, and what else it found."""

from __future__ import annotations

import collections
import csv
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from ai_edge_litert.interpreter import Interpreter

Array = Any
Inputs = dict[str, Array]
Result = tuple[Array, dict[str, Any]]
NPU = "ethos-u85-256"


def batches(inputs: Inputs, size: int, cuts_padding: bool = False) -> Iterator[Inputs]:
    for start in range(0, len(next(iter(inputs.values()))), size):
        batch = {name: x[start : start + size] for name, x in inputs.items()}
        if cuts_padding and "attention_mask" in batch:
            length = batch["attention_mask"].sum(axis=1).max()
            batch = {name: x[:, :length] for name, x in batch.items()}
        yield batch


def pytorch(model: Any, inputs: Inputs) -> Result:
    given = ({k: torch.from_numpy(x) for k, x in b.items()} for b in batches(inputs, 8, True))
    return torch.cat([[*model(**batch).values()][-1] for batch in given]).numpy(), {}


def onnx_runtime(file: Path, inputs: Inputs) -> Result:
    """With the default options, but for the threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    is_free = isinstance(session.get_inputs()[0].shape[0], str)
    given = batches(inputs, 8 if is_free else 1, is_free)
    return np.concatenate([session.run(None, batch)[-1] for batch in given]), {}


def litert(file: Path, inputs: Inputs, output: str) -> Result:
    runner = Interpreter(str(file)).get_signature_runner()
    coded = {}
    for name, port in runner.get_input_details().items():
        x, (step, zero) = inputs[name], port["quantization"]
        x = np.moveaxis(x, 1, -1) if x.ndim > 2 else x
        coded[name] = (np.clip(np.round(x / step) + zero, -128, 127) if step else x).astype(
            port["dtype"], order="C"
        )
    step, zero = runner.get_output_details()[output]["quantization"]
    codes = np.concatenate([runner(**batch)[output] for batch in batches(coded, 1)])
    return (codes.astype(np.float32) - zero) * step, _vela(file)


def _vela(file: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "ethosu.vela", file, "--accelerator-config", NPU, "--output-dir", folder]
        printed = subprocess.check_output([sys.executable, *map(str, command)], text=True)
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
    (on_cpu,) = re.findall(r"CPU operators = (\d+)", printed)
    return {"cycles": round(float(summary["cycles_total"])), "on_cpu": int(on_cpu)}


def rknn(file: Path, inputs: Inputs, calibration: Inputs, algorithm: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("calibration.npz", "test.npz", "outputs.npy")]
        np.savez(paths[0], **calibration)
        np.savez(paths[1], **inputs)
        command = [Path(__file__).resolve().with_name("rknn.sh"), file.resolve(), *paths, algorithm]
        # It leaves files where it runs.
        done = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit((done.stdout + done.stderr)[-3000:])
        places = re.findall(r"\] \d+ +(\w+) +\w+ +(CPU|NPU) ", done.stdout + done.stderr)
        if not places:
            sys.exit("rknn-toolkit2 did not print where the operators run")
        on_cpu = [x for x, place in places if place == "CPU" and not x.endswith("putOperator")]
        facts = {"on_cpu": len(on_cpu), "cpu_operators": collections.Counter(on_cpu)}
        return np.load(paths[2]), facts
