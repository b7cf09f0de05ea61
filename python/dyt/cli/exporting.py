"""The work of `dyt export`: load a converted model, make up inputs, export, and compare."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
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
from dyt.cli.memory import require_memory
from dyt.cli.models import _quieten
from dyt.cli.progress import stage
from dyt.onnx.tracing import named_outputs
from dyt.surgery import made_up_inputs, record
from dyt.trained.batches import run

Inputs = dict[str, Tensor]

_KNOWN = {"input_ids", "decoder_input_ids", "pixel_values", "input_values", "input_features"}
_USE_PYTHON = "load it with dyt.from_pretrained, and pass inputs of your own to dyt.onnx.export"
# Of an output's largest value. Rounding costs about 1e-6, and a wrong graph far more than this.
_TOLERANCE = 1e-3
# The weights in PyTorch, in the exporter's graph, and in ONNX Runtime.
_COPIES = 3


def weight_bytes(folder: Path) -> int:
    """Refuses what is not the folder of a converted transformers model."""
    config = folder / "config.json"
    if not config.is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise CommandError(f"{folder} {problem}; pass one that dyt convert wrote")
    try:
        settings = dict(json.loads(config.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CommandError(f"{config} is cut short or damaged: {error}") from None
    if record.KEY not in settings:
        raise CommandError(f"{folder} is not a converted model; run dyt convert on it first")
    if "_diffusers_version" in settings:
        raise CommandError(f"{folder} is a diffusers model; {_USE_PYTHON}")
    widening = 2 if settings.get("dtype") in ("bfloat16", "float16") else 1
    return widening * sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def load_converted(folder: Path, destination: Path) -> Any:
    size = weight_bytes(folder)
    require_memory(str(folder), _COPIES * size, torch.device("cpu"))
    if size > (free := shutil.disk_usage(destination).free):
        raise CommandError(
            f"the disk is too full: the model needs {size / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free"
        )
    _quieten()
    return dyt.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def export_and_check(model: Any, path: Path, library: str | None) -> dict[str, Any]:
    """With a library the model is fused. Gives its inputs and outputs, and the largest error."""
    shapes = _input_shapes(model)
    with stage("Exporting"), _exporter_tamed():
        dyt.onnx.export(model, _random_inputs(model, shapes), path, fused=library is not None)
    with stage("Checking"):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # It raises what it would log.
        if library is not None:
            options.register_custom_ops_library(library)
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            errors = [
                _error(model, session, _resized(shapes, session, batch, stretch))
                for batch, stretch in ((3, 1.45), (1, 0.7))
            ]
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
    """It warns of its own internals, and fails with pages of graph and advice."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or list(causes(error))[-1]).strip().partition("\n")[0]
        problem = f"PyTorch cannot export this model: {cause[:300]}"
        raise CommandError(resource_problem(error) or problem) from error
    finally:
        logging.disable(logging.NOTSET)


def _input_shapes(model: Any) -> dict[str, list[int]]:
    """The example's shapes, from the first guess that the model accepts."""
    for _, guess in itertools.islice(next(made_up_inputs.for_model(model)), 16):
        shapes = {k: [2, *v.shape[1:]] for k, v in guess.items() if isinstance(v, Tensor)}
        if not shapes.keys() <= _KNOWN:
            continue
        if "decoder_input_ids" in shapes:
            shapes["decoder_input_ids"][1] -= 3  # so that nothing ties it to the encoder's length
        if "input_ids" in shapes:
            takes = made_up_inputs.argument_names(model.forward)
            if "attention_mask" in takes:
                shapes["attention_mask"] = shapes["input_ids"]
            if "token_type_ids" in takes and getattr(model.config, "type_vocab_size", 0) > 1:
                shapes["token_type_ids"] = shapes["input_ids"]
        try:
            run(model, _random_inputs(model, shapes))
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            if resource_problem(error):
                raise
            continue
        return shapes
    raise CommandError(f"cannot make up inputs for a {type(model).__name__}; {_USE_PYTHON}")


def _resized(
    shapes: dict[str, list[int]], session: Any, batch: int, stretch: float
) -> dict[str, list[int]]:
    """Another batch, and another size on each axis that the exported model says may have one."""
    resized = {}
    for port in session.get_inputs():
        rest = zip(shapes[port.name][1:], port.shape[1:], strict=True)
        resized[port.name] = [batch, *(n if n == fixed else int(n * stretch) for n, fixed in rest)]
    return resized


def _random_inputs(model: Any, shapes: dict[str, list[int]]) -> Inputs:
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for name, shape in shapes.items():
        if name == "attention_mask":
            inputs[name] = torch.ones(shape, dtype=torch.int64)
            inputs[name][1:, -3:] = 0
        elif name.endswith("_ids"):
            words = 2 if name == "token_type_ids" else model.config.get_text_config().vocab_size
            inputs[name] = torch.randint(words, shape, generator=generator)
        else:
            inputs[name] = torch.randn(shape, generator=generator)
    return inputs


def _error(model: Any, session: Any, shapes: dict[str, list[int]]) -> float:
    inputs = _random_inputs(model, shapes)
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
