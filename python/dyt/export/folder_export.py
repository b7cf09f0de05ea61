"""The work of `dyt export`: load a converted model, and export it on made-up inputs."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dyt.common.errors import UserError
from dyt.common.memory import require_memory
from dyt.common.progress import stage
from dyt.data.example import DataOptions
from dyt.export.comparison import ports_of
from dyt.export.drafts import is_ours, staged, weights_of
from dyt.export.int8_export import Int8Export, as_arrays
from dyt.export.pooling import Pooling, pooled, pooling_in
from dyt.export.preparing import Preparation
from dyt.export.random_inputs import RandomInputs, find_inputs
from dyt.export.runtime_library import library_path
from dyt.export.torch_export import quiet_exporter
from dyt.export.writing import Form, write
from dyt.hub import loaded_model
from dyt.hub.checkpoint import Checkpoint, holds_record
from dyt.hub.opening import calibration_batches
from dyt.hub.origin import Origin
from dyt.model.batches import Batch
from dyt.tasks.choosing import task_for
from dyt.tasks.dataset import Dataset
from dyt.tasks.verdict import Verdict

VERSION = 1  # of the record
_USE_PYTHON = "load it with dyt.from_pretrained, and pass inputs of your own to dyt.onnx.export"
# The weights in PyTorch, in the exporter's graph, and in ONNX Runtime.
_COPIES = 3
_LONGEST_TEXT = 128


class Exported(NamedTuple):
    record: dict[str, Any]  # what `dyt export --json` prints
    verdict: Verdict | None
    is_prepared: bool  # whether the folder was converted with --int8


def export_folder(
    folder: Path,
    output: Path,
    data: DataOptions,
    *,
    sizes: dict[str, int],
    fused: bool,
    int8: bool,
    opset: int | None,
    original: str | None,
    overwrite: bool,
) -> Exported:
    library = library_path() if fused else None
    _check_output(output, overwrite)
    weights = weight_bytes(folder)  # refuses a wrong folder before the output's is made
    origin = Origin(str(folder), original)
    verdict = origin.verdict
    with staged(output, (".onnx", ".tflite")) as draft:
        model = load_converted(folder, weights, draft.parent)
        inputs = inputs_of(model, sizes, is_litert=output.suffix == ".tflite")
        pooling, integers = pooling_in(folder, data.prompt), None
        if pooling and pooling.prompt is not None:
            data = replace(data, prompt=pooling.prompt)
        if int8:
            integers = Int8Export(origin, inputs, data)
        found = export_and_check(origin, inputs, pooling, draft, fused, opset, integers)
        files = [output, weights_of(output)] if weights_of(draft).exists() else [output]
        _check_output(output, overwrite)  # Another run may have ended meanwhile.
    if integers:
        verdict = integers.verdict.after(None if origin.has_original else verdict)
    record = {"version": VERSION, "files": list(map(str, files)), "library": library, **found}
    record |= {"verdict": verdict and verdict.name, "reason": verdict and verdict.reason}
    return Exported(record, verdict, bool(origin.record.get("int8")))


def _check_output(output: Path, overwrite: bool) -> None:
    if output.is_file() and not is_ours(output):
        raise UserError(
            f"{output} exists and was not written by this command, so it is never replaced; "
            "choose another name"
        )
    for path in (output, weights_of(output)):
        if path.is_file() and not overwrite:
            raise UserError(f"{path} exists; pass --overwrite, or choose another name")


def weight_bytes(folder: Path) -> int:
    """The size of a converted model's weights. Raises if the folder holds no such model."""
    if not (folder / "config.json").is_file():  # It must not be taken for a name on the Hub.
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {problem}; pass one that dyt convert wrote")
    settings = Checkpoint(str(folder)).config()
    if not holds_record(settings):
        raise UserError(f"{folder} is not a converted model; run dyt convert on it first")
    if "_diffusers_version" in settings:
        raise UserError(f"{folder} is a diffusers model; {_USE_PYTHON}")
    widening = 2 if settings.get("dtype") in ("bfloat16", "float16") else 1
    files = [*folder.glob("*.safetensors")] or folder.glob("pytorch_model.bin")  # as timm saves
    return widening * sum(path.stat().st_size for path in files)


def load_converted(folder: Path, size: int, destination: Path) -> Any:
    require_memory(str(folder), _COPIES * size, torch.device("cpu"))
    if size > (free := shutil.disk_usage(destination).free):
        raise UserError(
            f"the disk is too full: the model needs {size / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free"
        )
    return loaded_model.load_converted(str(folder), torch.device("cpu"))


@torch.no_grad()
def inputs_of(model: Any, sizes: dict[str, int], is_litert: bool) -> RandomInputs:
    if (inputs := find_inputs(model)) is None:
        raise UserError(f"cannot make up inputs for a {type(model).__name__}; {_USE_PYTHON}")
    if not is_litert:
        return inputs.fixed_to(sizes)
    inputs = inputs.without_audio_mask().fixed_to({"batch": 1} | sizes)
    if free := [label for axes in inputs.free_axes.values() for label in axes.values()]:
        raise UserError(f"a .tflite file has fixed sizes; pass --size {free[0]}=N")
    return inputs


def _scores_batches(folder: str, inputs: RandomInputs) -> list[Batch]:
    """On which a float file for integer hardware finds how low attention's scores go."""
    if "input_ids" not in inputs.shapes:
        return [inputs.make()]
    task = task_for(inputs.model, loaded_model.load_task(folder).processing)
    dataset = Dataset(task.limited_to(inputs.fixed.get("length", _LONGEST_TEXT)), None)
    return [inputs.make(), *calibration_batches(dataset, seed=0)]


@torch.no_grad()
def export_and_check(
    origin: Origin,
    inputs: RandomInputs,
    pooling: Pooling | None,
    path: Path,
    fused: bool,
    opset: int | None,
    int8: Int8Export | None,
) -> dict[str, Any]:
    """Exports the model, and returns the file's inputs, outputs, limits and largest error."""
    form, preparation = Form(fused, opset or Form.opset), None
    if int8 or (origin.record.get("int8") and not fused):
        batches = int8.calibration_batches() if int8 else _scores_batches(origin.folder, inputs)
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
