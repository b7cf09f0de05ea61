"""The work of `dyt export`: load a converted model, and export it on made-up inputs."""

from __future__ import annotations

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import dyt
from dyt.cli.errors import CommandError, causes, resource_problem
from dyt.cli.export.inputs import find_inputs
from dyt.cli.memory import require_memory
from dyt.cli.models import quieten
from dyt.cli.progress import stage
from dyt.hub import record
from dyt.hub.loading import read_config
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
    if record.KEY not in settings:
        raise CommandError(f"{folder} is not a converted model; run dyt convert on it first")
    if "_diffusers_version" in settings:
        raise CommandError(f"{folder} is a diffusers model; {_USE_PYTHON}")
    widening = 2 if settings.get("dtype") in ("bfloat16", "float16") else 1
    return widening * sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def load_converted(folder: Path, size: int, destination: Path) -> Any:
    require_memory(str(folder), _COPIES * size, torch.device("cpu"))
    if size > (free := shutil.disk_usage(destination).free):
        raise CommandError(
            f"the disk is too full: the model needs {size / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free"
        )
    quieten()
    return dyt.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def export_and_check(model: Any, path: Path, fused: bool) -> dict[str, Any]:
    """Exports the model, and returns the file's inputs, outputs, limits and largest error."""
    inputs = find_inputs(model)
    if inputs is None:
        raise CommandError(f"cannot make up inputs for a {type(model).__name__}; {_USE_PYTHON}")
    with stage("Exporting and checking"), _quiet_exporter():
        written = write(model, inputs.make(), path, fused, inputs.axes)
    return {
        "inputs": _describe(written.session.get_inputs()),
        "outputs": _describe(written.session.get_outputs()),
        "limits": list(map(str, written.limits)),
        "error": written.error,
    }


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silences PyTorch's exporter, and cuts its pages of error down to one line."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or list(causes(error))[-1]).strip().partition("\n")[0]
        problem = f"PyTorch cannot export this model: {cause[:300]}"
        raise CommandError(resource_problem(error) or problem) from error
    finally:
        logging.disable(logging.NOTSET)


def _describe(ports: list[Any]) -> dict[str, Any]:
    def dtype(port: Any) -> str:
        name: str = port.type.removeprefix("tensor(").removesuffix(")")
        return "float32" if name == "float" else name

    return {port.name: {"dtype": dtype(port), "shape": port.shape} for port in ports}
