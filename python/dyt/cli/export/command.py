"""dyt export"""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dyt.cli import options
from dyt.cli.errors import CommandError, one_line_errors
from dyt.common.tables import Table, printable
from dyt.onnx import library_path
from dyt.onnx.files import is_ours, staged, weights_of

VERSION = 1  # of what --json prints


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A converted model's folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .onnx file to make.")],
    fused: Annotated[
        bool, typer.Option("--fused", help="Use dyt's own operators for ONNX Runtime.")
    ] = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a converted model as ONNX, and check it against PyTorch in ONNX Runtime.

    It needs the extra onnx. DIR holds a converted transformers model of text, pictures or audio,
    whose inputs are made up. The file is in float32, and takes pictures of the model's own size;
    for anything else, call dyt.onnx.export. Memory must hold three copies of the weights.
    --overwrite never replaces a file that this command did not write.
    """
    with one_line_errors():
        for package in ("onnx", "onnxruntime", "onnxscript"):
            if importlib.util.find_spec(package) is None:
                raise CommandError(
                    f"{package} is missing; exporting needs pip install 'dyt[cli,onnx]'"
                )
        library = library_path() if fused else None
        output = output.expanduser()
        _check_output(output, overwrite)
        from dyt.cli.export.steps import export_and_check, load_converted, weight_bytes

        size = weight_bytes(folder)  # refuses a wrong folder before one is made for the output
        with staged(output) as draft:
            found = export_and_check(load_converted(folder, size, draft.parent), draft, fused)
            files = [output, weights_of(output)] if weights_of(draft).exists() else [output]
            _check_output(output, overwrite)  # Another run may have ended meanwhile.
        record = {"version": VERSION, "files": list(map(str, files)), "library": library, **found}
        print(json.dumps(record, indent=1) if as_json else _summary(record))


def _check_output(output: Path, overwrite: bool) -> None:
    if output.is_file() and not is_ours(output):
        raise CommandError(
            f"{output} exists and was not written by this command, so it is never replaced; "
            "choose another name"
        )
    for path in (output, weights_of(output)):
        if path.is_file() and not overwrite:
            raise CommandError(f"{path} exists; pass --overwrite, or choose another name")


def _summary(record: dict[str, Any]) -> str:
    rows = [
        [name, kind, port["dtype"], ", ".join(map(str, port["shape"]))]
        for kind in ("input", "output")
        for name, port in record[f"{kind}s"].items()
    ]
    lines = [
        f"Wrote {' and '.join(record['files'])}.",
        "On inputs of other sizes, ONNX Runtime differs from PyTorch by at most "
        f"{record['error']:.1e} of an output's largest value.",
    ]
    if record["limits"]:
        lines.append(f"The file refuses to run unless {' and '.join(record['limits'])}.")
    if record["library"]:
        lines.append(f"To run it, register the library {record['library']}")
    return f"{Table(['name', '', 'dtype', 'shape'], rows, [])}\n\n" + "\n".join(
        map(printable, lines)
    )
