"""The work of `dyt export`: load a converted model, export it, and compare the two."""

from __future__ import annotations

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

import dyt.onnx
from dyt.cli.errors import CommandError, causes, resource_problem
from dyt.cli.export_inputs import LONGER, find_inputs
from dyt.cli.memory import require_memory
from dyt.cli.models import quieten
from dyt.cli.progress import stage
from dyt.hub import read_config
from dyt.onnx.tracing import named_outputs
from dyt.surgery import record
from dyt.trained.batches import run

_OTHER_SIZES = ((3, LONGER), (1, 0.7))  # the batch, and the length as a share of the example's
_USE_PYTHON = "load it with dyt.from_pretrained, and pass inputs of your own to dyt.onnx.export"
# Of an output's largest value. Rounding costs about 1e-6, and a wrong graph far more than this.
_TOLERANCE = 1e-3
# The weights in PyTorch, in the exporter's graph, and in ONNX Runtime.
_COPIES = 3


def weight_bytes(folder: Path) -> int:
    """Refuses what is not the folder of a converted transformers model."""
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
def export_and_check(model: Any, path: Path, library: str | None) -> dict[str, Any]:
    """With a library the model is fused. Gives its inputs and outputs, and the largest error."""
    inputs = find_inputs(model)
    if inputs is None:
        raise CommandError(f"cannot make up inputs for a {type(model).__name__}; {_USE_PYTHON}")
    with stage("Exporting"), _exporter_tamed():
        dyt.onnx.export(model, inputs.make(), path, fused=bool(library), dynamic_axes=inputs.axes)
    with stage("Checking"):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # It raises what it would log.
        if library is not None:
            options.register_custom_ops_library(library)
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            errors = [_error(model, session, inputs.make(*size)) for size in _OTHER_SIZES]
        except Exception as error:  # Its errors have no base class of their own.
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            problem = f"ONNX Runtime cannot run the exported model: {str(error)[:300]}"
            raise CommandError(resource_problem(error) or problem) from error
    return {
        "inputs": _describe(session.get_inputs()),
        "outputs": _describe(session.get_outputs()),
        "error": max(errors),
    }


@contextlib.contextmanager
def _exporter_tamed() -> Iterator[None]:
    """It prints and warns of its own internals, and fails with pages of graph and advice."""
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


def _error(model: Any, session: Any, inputs: dict[str, Tensor]) -> float:
    found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    worst = 0.0
    for (name, right), values in zip(named_outputs(run(model, inputs)).items(), found, strict=True):
        if not right.isfinite().all():
            raise CommandError(f"the model's {name} is not finite in PyTorch, on random inputs")
        error = torch.inf
        if values.shape == right.shape:
            difference = (torch.from_numpy(values).double() - right.double()).abs().max()
            error = float(difference / right.double().abs().max().clamp(min=1e-30))
        if not error <= _TOLERANCE:  # NaN fails too
            shapes = {key: tuple(tensor.shape) for key, tensor in inputs.items()}
            raise CommandError(
                f"the exported model is wrong, so it was not kept: its {name} differs from "
                f"PyTorch's by {error:.1e} of the largest value, on inputs of the shapes {shapes}"
            )
        worst = max(worst, error)
    return worst


def _describe(ports: list[Any]) -> dict[str, Any]:
    def dtype(port: Any) -> str:
        name: str = port.type.removeprefix("tensor(").removesuffix(")")
        return "float32" if name == "float" else name

    return {port.name: {"dtype": dtype(port), "shape": port.shape} for port in ports}
