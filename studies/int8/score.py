"""Scores a folder of `dyt convert --int8`, and its original, in each toolchain that is named.

    python studies/int8/score.py CONVERTED --test PATH [--data PATH] --in TOOLCHAIN...

The scores are added to results/, for page.py. They hold nothing of the data.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import types
from pathlib import Path
from typing import Any

import labelled
import numpy as np
import runtimes
import torch
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

import dyt
from dyt.common.files import write_json
from dyt.data.example import DataOptions
from dyt.export import folder_export
from dyt.export.int8_export import Int8Export, as_arrays
from dyt.export.pooling import pooled, pooling_in
from dyt.export.writing import Form, write
from dyt.hub.origin import Origin

VERSION = 2
TOOLCHAINS = ("float32", "qdq", "runtime", "litert", "rknn", "rknn-kl")
_RKNN_EXAMPLES, _RKNN_OPSET = 20, 19


class Contender:
    """The converted model or its original. Both go through the same exporter, on the same data."""

    def __init__(self, name: str, model: Any, given: argparse.Namespace) -> None:
        self._name, self._model, self._given = name, model, given
        self._pooling = pooling_in(given.converted, None)
        self._data = DataOptions(given.data, given.column)
        self._origin = Origin(str(given.converted), given.original)

    def _prepare(self, is_fixed: bool) -> tuple[Any, Int8Export]:
        given = self._given
        sizes = {"batch": 1} | ({"length": given.length} if given.length else {})
        made_up = folder_export.inputs_of(self._model, sizes if is_fixed else {}, is_litert=False)
        return made_up, Int8Export(self._origin, made_up, self._data)

    def run(self, toolchain: str, test: runtimes.Inputs, files: Path) -> runtimes.Result:
        whole = pooled(self._model, self._pooling)
        if toolchain == "float32":
            return runtimes.pytorch(whole, test)
        made_up, export = self._prepare(is_fixed=toolchain not in ("qdq", "runtime"))
        file = files / f"{self._name}-{toolchain}.{'tflite' if toolchain == 'litert' else 'onnx'}"
        if toolchain in ("qdq", "litert"):
            found = folder_export.export_and_check(
                self._origin, made_up, self._pooling, file, False, None, export
            )
            if toolchain == "qdq":
                return runtimes.onnx_runtime(file, test)
            return runtimes.litert(file, test, [*found["outputs"]][-1])

        batches = as_arrays(made_up, export.calibration_batches())
        if toolchain == "runtime":
            exact = files / f"{self._name}-float32.onnx"
            write(whole, made_up.make(), exact, Form(), made_up.free_axes)
            _quantise_products(exact, file, batches)
            return runtimes.onnx_runtime(file, test)
        folder_export.export_and_check(
            self._origin, made_up, self._pooling, file, False, _RKNN_OPSET, None
        )
        some = {k: np.concatenate([b[k] for b in batches[-_RKNN_EXAMPLES:]]) for k in batches[0]}
        return runtimes.rknn(file, test, some, "normal" if toolchain == "rknn" else "kl_divergence")


def _quantise_products(exact: Path, file: Path, batches: list[runtimes.Inputs]) -> None:
    """ONNX Runtime's own quantiser, with the norms, the softmax and the stream left in float."""
    feeds = iter(batches)
    quantize_static(
        exact,
        file,
        types.SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Conv", "Gemm", "MatMul"],
        per_channel=True,
        activation_type=QuantType.QUInt8,  # its faster setting on x86
        calibrate_method=CalibrationMethod.MinMax,
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("converted", type=Path)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--in", dest="toolchains", nargs="+", choices=TOOLCHAINS, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--column")
    parser.add_argument("--original")
    parser.add_argument("--length", type=int, help="to which texts are cut or padded")
    parser.add_argument("--only", choices=("original", "dyt"))
    parser.add_argument("--files", type=Path, help="keep the exported files in this folder")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    given = parser.parse_args()

    origin = Origin(str(given.converted), given.original)
    subject, record = origin.open_original(DataOptions(), "cpu", copies=2), origin.record
    source = given.original or record["model"]
    test = labelled.read(given.test, source, given.length)
    models = {"original": subject.model, "dyt": dyt.from_pretrained(given.converted)}
    path = given.results / f"{Path(source).name}.json"
    result = json.loads(path.read_bytes()) if path.exists() else {"scores": {}}
    result |= {"version": VERSION, "model": path.stem, "measure": test.measure}
    result |= {key: record[key] for key in ("steps", "history", "versions")}
    result["held_out_measure"] = record["quality"][record["saved"]]["measure"]
    given.results.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (files := given.files or Path(scratch)).mkdir(exist_ok=True)
        for toolchain in given.toolchains:
            for name in [given.only] if given.only else models:
                outputs, facts = Contender(name, models[name], given).run(
                    toolchain, test.inputs, files
                )
                found = {"score": float(test.score(outputs)), **facts}
                result["scores"].setdefault(toolchain, {})[name] = found
                write_json(path, result)
                print(toolchain, name, found, flush=True)


if __name__ == "__main__":
    main()
