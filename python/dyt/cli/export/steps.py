"""The work of `dyt export`: load a converted model, and export it on made-up inputs."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import torch

from dyt.cli import models
from dyt.cli.errors import CommandError
from dyt.cli.export.inputs import RandomInputs, find_inputs
from dyt.cli.export.int8 import Int8Export
from dyt.cli.export.pooling import Pooling, pooled
from dyt.cli.memory import require_memory
from dyt.cli.progress import stage
from dyt.cli.quiet import quiet_exporter
from dyt.hub.loading import read_config
from dyt.hub.record import holds_record
from dyt.onnx.writing import write

_USE_PYTHON = "load it with dyt.from_pretrained, and pass inputs of your own to dyt.onnx.export"
# The weights in PyTorch, in the exporter's graph, and in ONNX Runtime.
_COPIES = 3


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
def inputs_of(model: Any, sizes: dict[str, int]) -> RandomInputs:
    if (inputs := find_inputs(model)) is None:
        raise CommandError(f"cannot make up inputs for a {type(model).__name__}; {_USE_PYTHON}")
    return inputs.fixed_to(sizes)


@torch.no_grad()
def export_and_check(
    inputs: RandomInputs, pooling: Pooling | None, path: Path, fused: bool, int8: Int8Export | None
) -> dict[str, Any]:
    """Exports the model, and returns the file's inputs, outputs, limits and largest error."""
    with stage("Exporting and checking"), quiet_exporter():
        written = write(pooled(inputs.model, pooling), inputs.make(), path, fused, inputs.free_axes)
    record = {
        "inputs": _describe(written.session.get_inputs()),
        "outputs": _describe(written.session.get_outputs()),
        "limits": list(map(str, written.limits)),
        "prompt": pooling.prompt if pooling else None,
        "error": written.error,
        "int8": None,
    }
    limits = written.limits
    del written  # Its session holds the file, which the int8 one replaces.
    return record | (int8.write(path, limits, pooling) if int8 else {})


def _describe(ports: list[Any]) -> dict[str, Any]:
    def dtype(port: Any) -> str:
        name: str = port.type.removeprefix("tensor(").removesuffix(")")
        return "float32" if name == "float" else name

    return {port.name: {"dtype": dtype(port), "shape": port.shape} for port in ports}
