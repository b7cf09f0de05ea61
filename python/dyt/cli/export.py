"""dyt export"""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import typer

from dyt.cli import options
from dyt.cli.exits import exit_if_poor, one_line_errors
from dyt.common.errors import UserError, install_advice

_LARGEST_SIZE = 1_000_000


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A converted model's folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .onnx or .tflite file to make.")
    ],
    fused: Annotated[
        bool, typer.Option("--fused", help="Use dyt's own operators for ONNX Runtime.")
    ] = False,
    int8: Annotated[
        bool,
        typer.Option("--int8", help="Write 8-bit integers with static scales, and score them."),
    ] = False,
    opset: Annotated[
        int | None,
        typer.Option(min=17, max=23, help="The version of ONNX's operators: 20 by default."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AXIS=N",
            help="Fix an axis, as in --size batch=1 --size length=128. May be repeated.",
        ),
    ] = None,
    data: options.Data = None,
    original: options.Original = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    prompt: options.Prompt = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a converted model as ONNX or for LiteRT, and check the file in its own runtime.

    It needs the extra onnx, or litert for a .tflite file, which is always in int8. DIR holds a
    converted transformers or timm model of text, pictures or audio, whose inputs are made up. The
    file takes pictures of the model's own size; for anything else, call dyt.onnx.export. A
    sentence-transformers model also gives sentence_embedding, or a cross-encoder's scores. Memory
    must hold three copies of the weights, or five for --int8. --overwrite never replaces a file
    that this command did not write.

    --int8 calibrates on --data, and scores the file on a held-out part of it, against the original
    if that is known. Any other file has the verdict of its folder. Exit status 3 means that the
    file is written, and is poor.
    """
    with one_line_errors():
        is_litert = output.suffix == ".tflite"
        for package in ("onnx", "onnxruntime", "onnxscript", *["ai_edge_quantizer"] * is_litert):
            if importlib.util.find_spec(package) is None:
                advice = install_advice("cli", "litert" if is_litert else "onnx")
                raise UserError(f"{package} is missing; to export, {advice}")
        if is_litert and (opset or not int8):
            raise UserError("a .tflite file needs --int8, and has no --opset")
        if fused and int8:
            raise UserError("pass --fused or --int8, not both; an int8 file is standard ONNX")
        given = {"data": data, "original": original, "column": column, "encoding": encoding}
        if not int8 and (extra := [name for name, value in given.items() if value is not None]):
            raise UserError(f"--{extra[0]} is for --int8")
        sizes = dict(map(_parse_size, size or []))
        from dyt.cli.summaries import export_summary
        from dyt.data.example import DataOptions
        from dyt.export.folder_export import export_folder

        result = export_folder(
            folder,
            output.expanduser(),
            DataOptions(data, column, encoding, prompt),
            sizes=sizes,
            fused=fused,
            int8=int8,
            opset=opset,
            original=original,
            overwrite=overwrite,
        )
        print(json.dumps(result.record, indent=1) if as_json else export_summary(*result))
    exit_if_poor(result.record["verdict"] == "poor")


def _parse_size(text: str) -> tuple[str, int]:
    axis, _, number = text.partition("=")
    if not (number.isdecimal() and 0 < int(number) <= _LARGEST_SIZE):
        raise UserError(
            f"--size takes an axis and a number from 1 to {_LARGEST_SIZE:,}, as in length=128, "
            f"but is {text}"
        )
    return axis, int(number)
