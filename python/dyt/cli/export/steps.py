"""The work of `dyt export`: load a converted model, and export it on made-up inputs."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dyt.analysis.batches import Batch
from dyt.cli import models
from dyt.cli.errors import CommandError
from dyt.cli.export.inputs import RandomInputs, find_inputs
from dyt.cli.export.int8 import Int8Export, as_arrays
from dyt.cli.export.pooling import Pooling, pooled
from dyt.cli.inputs import calibration_batches
from dyt.cli.memory import require_memory
from dyt.cli.origin import read_record
from dyt.cli.progress import stage
from dyt.cli.quiet import quiet_exporter
from dyt.hub.loading import read_config
from dyt.hub.record import holds_record
from dyt.integer.preparing import Preparation
from dyt.onnx.comparison import ports_of
from dyt.onnx.writing import Form, write
from dyt.tasks.choosing import task_for
from dyt.tasks.dataset import Dataset

_USE_PYTHON = "load it with dyt.from_pretrained, and pass inputs of your own to dyt.onnx.export"
# The weights in PyTorch, in the exporter's graph, and in ONNX Runtime.
_COPIES = 3
_LONGEST_TEXT = 128


def weight_bytes(folder: Path) -> int:
    """The size of a converted model's weights. Raises if the folder holds no such model."""
    if not (folder / "config.json").is_file():  # It must not be taken for a name on the Hub.
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise CommandError(f"{folder} {problem}; pass one that dyt convert wrote")
    settings = read_config(str(folder), {})
    if not holds_record(settings):
        raise CommandError(f"{folder} is not a converted model; run dyt convert on it first")
    if "_diffusers_version" in settings:
        raise CommandError(f"{folder} is a diffusers model; {_USE_PYTHON}")
    widening = 2 if settings.get("dtype") in ("bfloat16", "float16") else 1
    files = [*folder.glob("*.safetensors")] or folder.glob("pytorch_model.bin")  # as timm saves
    return widening * sum(path.stat().st_size for path in files)


def load_converted(folder: Path, size: int, destination: Path) -> Any:
    require_memory(str(folder), _COPIES * size, torch.device("cpu"))
    if size > (free := shutil.disk_usage(destination).free):
        raise CommandError(
            f"the disk is too full: the model needs {size / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free"
        )
    return models.load_converted(str(folder), torch.device("cpu"))


@torch.no_grad()
def inputs_of(model: Any, sizes: dict[str, int], is_litert: bool) -> RandomInputs:
    if (inputs := find_inputs(model)) is None:
        raise CommandError(f"cannot make up inputs for a {type(model).__name__}; {_USE_PYTHON}")
    if not is_litert:
        return inputs.fixed_to(sizes)
    inputs = inputs.without_audio_mask().fixed_to({"batch": 1} | sizes)
    if free := [label for axes in inputs.free_axes.values() for label in axes.values()]:
        raise CommandError(f"a .tflite file has fixed sizes; pass --size {free[0]}=N")
    return inputs


def _scores_batches(folder: Path, inputs: RandomInputs) -> list[Batch]:
    """On which a float file for integer hardware finds how low attention's scores go."""
    if "input_ids" not in inputs.shapes:
        return [inputs.make()]
    task = task_for(inputs.model, models.load_task(str(folder), None).processing)
    dataset = Dataset(task.limited_to(inputs.fixed.get("length", _LONGEST_TEXT)), None)
    return [inputs.make(), *calibration_batches(dataset, seed=0)]


@torch.no_grad()
def export_and_check(
    folder: Path,
    inputs: RandomInputs,
    pooling: Pooling | None,
    path: Path,
    fused: bool,
    opset: int | None,
    int8: Int8Export | None,
) -> dict[str, Any]:
    """Exports the model, and returns the file's inputs, outputs, limits and largest error."""
    form, preparation = Form(fused, opset or Form.opset), None
    if int8 or (read_record(str(folder)).get("int8") and not fused):
        batches = int8.calibration_batches() if int8 else _scores_batches(folder, inputs)
        preparation = Preparation(as_arrays(inputs, batches), is_for_int8=bool(int8))
        form = Form(rewrite=preparation) if int8 else replace(form, rewrite=preparation)
    draft = path.with_suffix(".onnx")
    with stage("Exporting and checking"), quiet_exporter():
        written = write(pooled(inputs.model, pooling), inputs.make(), draft, form, inputs.free_axes)
    record = {
        **ports_of(written.session),
        "limits": list(map(str, written.limits)),
        "prompt": pooling.prompt if pooling else None,
        "error": written.error,
        "int8": None,
    }
    graph = written.model
    del written  # Its session holds the file, which the int8 one replaces.
    if int8 and preparation:
        record |= int8.write(graph, preparation, path, opset, pooling)
    return record
