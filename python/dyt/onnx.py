"""Exports a model to ONNX, and finds the operators that run DyT in ONNX Runtime."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from dyt.common.errors import install_advice
from dyt.export.drafts import staged
from dyt.export.runtime_library import library_path
from dyt.model.batches import Example, check_model, required_inputs

__all__ = ["export", "library_path"]


def export(
    model: nn.Module,
    example_inputs: Example,
    path: str | os.PathLike[str],
    *,
    fused: bool = False,
    opset: int = 20,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    """Exports a model, as it runs in eval mode, to an ONNX file. The model is not changed.

    The file is checked in ONNX Runtime: on the example, with each dynamic axis at 1 and at a
    greater size, and with padding. At real tokens it must be within 0.001 of an output's largest
    value, or 0.03 for a model on a GPU. If the model takes another branch at some sizes, the file
    refuses those when it runs.

    If the model is not float32, or is fused in a build without the library, a standard float32
    export is checked in the file's place. Of a model that draws random numbers, only the shapes
    are compared. A killed export leaves a folder `dyt-*.partial`, which you can delete.

    Args:
        model: Any module that `torch.onnx.export` can trace.
        example_inputs: As for `dyt.convert`. Each tensor becomes an input with its argument's
            name, and any other value a constant.
        path: Its name ends in `.onnx`. Weights past 1.5 GB go beside it, in `NAME.onnx.data`.
            An earlier file is replaced only once the new one has passed its check.
        fused: Whether each DyT becomes one node, which needs the library of `library_path` to
            run, and not standard operators. It is for float32.
        opset: The version of ONNX's operators, from 17 to 23.
        dynamic_axes: For each input, the names of the axes that may have any size. By default
            the first axis may, and the second of two or three, wherever the model allows it.

    Raises:
        ImportError: onnxscript or onnxruntime is missing.
        ValueError: An argument is wrong, `fused` finds no DyT or one of another dtype, or the
            file fails its check.
        torch.onnx.OnnxExporterError: PyTorch cannot export this model.

    Examples:
        >>> import tempfile, torch, dyt, dyt.onnx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     dyt.onnx.export(dyt.DyT(4), {"x": torch.randn(2, 4)}, f"{folder}/layer.onnx")
    """
    check_model(model)
    for package in ("onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"exporting needs {package}; {install_advice('onnx')}")
    from dyt.export.writing import Form, write

    with staged(Path(path)) as draft:
        write(
            model, required_inputs(model, example_inputs), draft, Form(fused, opset), dynamic_axes
        )
