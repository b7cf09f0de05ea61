"""Converts one model by `dyt convert`, and its ONNX file by `dyt-onnx`, and compares the two.

    python studies/conversion/front_ends.py MODEL FILE.onnx --data PATH --test PATH --method M

The result goes to results/front-ends/, for table.py. Run it on an idle machine, after make native.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from scores import divergences
from torch import Tensor

import dyt
from dyt.bench.results import processor_name
from dyt.common.files import write_json
from dyt.common.timing import interleave, speedup

VERSION = 3
_HERE = Path(__file__).resolve().parent
_DYT = (sys.executable, "-m", "dyt")
_POOR = 3  # an exit status, with a result all the same
_BATCH, _ROUNDS = 8, 40
Batch = dict[str, Tensor]


def cost_of(*words: object) -> dict[str, float]:
    started = time.monotonic()
    process = subprocess.Popen([*map(str, words)], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in (0, _POOR):
        sys.exit(code)
    return {"seconds": time.monotonic() - started, "peak_bytes": 1024 * used.ru_maxrss}


def batches_in(folder: Path, count: int) -> list[Batch]:
    arrays = {file.stem: torch.from_numpy(np.load(file)[:count]) for file in folder.glob("*.npy")}
    if "input_ids" in arrays:
        arrays.setdefault("token_type_ids", torch.zeros_like(arrays["input_ids"]))
    parts = zip(*(x.split(_BATCH) for x in arrays.values()), strict=True)
    return [dict(zip(arrays, part, strict=True)) for part in parts]


def in_runtime(file: Path) -> Callable[[Batch], Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or each session's idle threads would slow the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)
    names = [each.name for each in session.get_inputs()]
    return lambda batch: torch.from_numpy(
        session.run(None, {name: batch[name].numpy() for name in names})[0]
    )


def in_pytorch(model: Any) -> Callable[[Batch], Tensor]:
    return lambda batch: model(**{k: x for k, x in batch.items() if k != "token_type_ids"})[0]


def quality(
    original: Callable[[Batch], Tensor],
    converted: Callable[[Batch], Tensor],
    batches: list[Batch],
    is_embedding: bool,
) -> dict[str, float]:
    """The mean over examples, and half of its 95% interval."""
    values = []
    for batch in batches:
        theirs, ours = original(batch), converted(batch)
        mask = batch.get("attention_mask", torch.ones(len(ours), 1))
        if is_embedding:
            pooled = ((x * mask[..., None]).sum(dim=1) for x in (theirs, ours))
            values.append(torch.cosine_similarity(next(pooled), next(pooled)))
        else:
            each = divergences(theirs, ours).view_as(mask)
            values.append((each * mask).sum(dim=1) / mask.sum(dim=1))
    scores = torch.cat(values)
    return {"mean": float(scores.mean()), "margin": 1.96 * float(scores.std()) / len(scores) ** 0.5}


def speed(runs: list[Callable[[Batch], Tensor]], batch: Batch) -> dict[str, float]:
    jobs = {str(number): functools.partial(run, batch) for number, run in enumerate(runs)}
    times = interleave(jobs, _ROUNDS)
    return vars(speedup(times["0"], times["1"]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    for option in ("--data", "--test", "--method"):
        parser.add_argument(option, required=True)
    parser.add_argument("--examples", type=int, default=200, help="of --test to score")
    parser.add_argument("--program", default=_HERE.parents[1] / "build/native/dyt-onnx")
    parser.add_argument("--results", type=Path, default=_HERE / "results/front-ends")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch, method = Path(name), ("--method", given.method)
        for part, path in (("data", given.data), ("test", given.test)):
            cost_of(*_DYT, "data", path, "--model", given.model, "--save", scratch / part)
        folder, file = scratch / "converted", scratch / "converted.onnx"
        options = "--data", given.data, "--minutes", 0, "-o", folder
        python: dict[str, Any] = cost_of(*_DYT, "convert", given.model, *method, *options)
        native_options = "--data", scratch / "data", "-o", file
        native: dict[str, Any] = cost_of(
            given.program, "convert", given.file, *method, *native_options
        )

        converted, batches = (
            dyt.from_pretrained(folder),
            batches_in(scratch / "test", given.examples),
        )
        kind = getattr(transformers, type(converted).__name__)
        models = kind.from_pretrained(given.model, dtype=torch.float32).eval(), converted
        runs = [in_runtime(each) for each in (given.file, file)]
        is_embedding = converted.base_model is converted
        python |= quality(in_pytorch(models[0]), in_pytorch(models[1]), batches, is_embedding)
        native |= quality(runs[0], runs[1], batches, is_embedding)
        one = {name: x[:1] for name, x in batches[0].items()}
        speeds = {"1": speed(runs, one), str(_BATCH): speed(runs, batches[0])}

    model = Path(given.model).name
    result = {"version": VERSION, "model": model, "method": given.method, "speeds": speeds}
    result |= {"processor": processor_name(), "onnxruntime": onnxruntime.__version__}
    result |= {"measure": "cosine" if is_embedding else "KL", "dyt": python, "dyt-onnx": native}
    given.results.mkdir(parents=True, exist_ok=True)
    write_json(given.results / f"{model}-{given.method}.json", result)
    print(result)


if __name__ == "__main__":
    main()
