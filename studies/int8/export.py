"""Exports a converted model in int8, and its original by the same exporter.

    python studies/int8/export.py CONVERTED FILES [--data PATH] [--size length=128]

FILES gets dyt.onnx and original.onnx. With --peer it also gets runtime.onnx: the original, by ONNX
Runtime's own static quantiser.
"""

from __future__ import annotations

import argparse
import types
from pathlib import Path

import torch
from onnxruntime.quantization import QuantType, quantize_static

from dyt.cli import app, inputs, origin
from dyt.cli.export.inputs import find_inputs
from dyt.cli.export.int8 import write_int8
from dyt.cli.export.pooling import pooled, pooling_in
from dyt.cli.options import POOR_STATUS
from dyt.integer.simulation import Simulation
from dyt.onnx.writing import write


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("converted")
    parser.add_argument("files", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--original")
    parser.add_argument("--size", action="append", default=[])
    parser.add_argument("--peer", action="store_true")
    given = parser.parse_args()
    options = [f"--{name}={x}" for name in ("data", "original") if (x := getattr(given, name))]
    options += [*(f"--size={size}" for size in given.size), f"--output={given.files}/dyt.onnx"]
    arguments = ["export", given.converted, "--int8", "--overwrite", *options]
    if app(arguments, standalone_mode=False) not in (None, POOR_STATUS):
        raise SystemExit(1)

    record = origin.read_record(given.converted)
    source = origin.find_original(given.converted, record, given.original)
    subject, dataset, _ = inputs.open_inputs(
        source.name, inputs.DataOptions(given.data), "cpu", copies=1, revision=source.revision
    )
    free, pooling = find_inputs(subject.model), pooling_in(Path(given.converted), None)
    assert free is not None
    made_up = free.fixed_to({k: int(n) for k, n in (size.split("=") for size in given.size)})
    batches = list(map(free.fitted, inputs.calibration_batches(dataset, seed=0)))
    simulation = Simulation(subject.model, free.make())
    simulation.calibrate(batches)
    write_int8(simulation, made_up, pooling, given.files / "original.onnx", [])
    if given.peer:
        exact = given.files / "float32.onnx"
        write(pooled(subject.model, pooling), made_up.make(), exact, False, made_up.free_axes)
        feeds = ({name: x.numpy() for name, x in batch.items()} for batch in batches)
        reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
        # Its faster setting on x86.
        quantize_static(
            exact, given.files / "runtime.onnx", reader, activation_type=QuantType.QUInt8
        )


if __name__ == "__main__":
    main()
