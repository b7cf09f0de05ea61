"""dyt export"""

import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dyt.cli import options
from dyt.cli.errors import CommandError, one_line_errors
from dyt.cli.verdicts import exit_if_poor, sample_lines, stress_table, verdict_lines
from dyt.common.installing import install_advice
from dyt.common.tables import Table, printable
from dyt.onnx import library_path
from dyt.onnx.files import is_ours, staged, weights_of
from dyt.report.tables import quality_table
from dyt.tasks.verdict import Verdict

VERSION = 1  # of what --json prints
_LARGEST_SIZE = 1_000_000
_REFERENCES = {"original": "the original", "float32": "the folder's model in float32"}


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
                raise CommandError(f"{package} is missing; to export, {advice}")
        if is_litert and (opset or not int8):
            raise CommandError("a .tflite file needs --int8, and has no --opset")
        if fused and int8:
            raise CommandError("pass --fused or --int8, not both; an int8 file is standard ONNX")
        given = {"data": data, "original": original, "column": column, "encoding": encoding}
        if not int8 and (extra := [name for name, value in given.items() if value is not None]):
            raise CommandError(f"--{extra[0]} is for --int8")
        sizes = dict(map(_parse_size, size or []))
        library = library_path() if fused else None
        output = output.expanduser()
        _check_output(output, overwrite)
        from dyt.cli import origin
        from dyt.cli.export import steps
        from dyt.cli.export.int8 import Int8Export
        from dyt.cli.export.pooling import pooling_in
        from dyt.cli.inputs import DataOptions

        weights = steps.weight_bytes(folder)  # refuses a wrong folder before the output's is made
        verdict = origin.stored_verdict(conversion := origin.read_record(str(folder)))
        with staged(output, (".onnx", ".tflite")) as draft:
            inputs = steps.inputs_of(
                steps.load_converted(folder, weights, draft.parent), sizes, is_litert
            )
            pooling, integers = pooling_in(folder, prompt), None
            if int8:
                prompt = pooling.prompt if pooling and pooling.prompt is not None else prompt
                wanted = DataOptions(data, column, encoding, prompt)
                integers = Int8Export(folder, inputs, wanted, original)
            found = steps.export_and_check(folder, inputs, pooling, draft, fused, opset, integers)
            files = [output, weights_of(output)] if weights_of(draft).exists() else [output]
            _check_output(output, overwrite)  # Another run may have ended meanwhile.
        if integers:
            verdict = integers.verdict.after(None if integers.has_original else verdict)
        record = {"version": VERSION, "files": list(map(str, files)), "library": library, **found}
        record |= {"verdict": verdict and verdict.name, "reason": verdict and verdict.reason}
        print(json.dumps(record, indent=1) if as_json else _summary(record, verdict, conversion))
    exit_if_poor(record["verdict"])


def _parse_size(text: str) -> tuple[str, int]:
    axis, _, number = text.partition("=")
    if not (number.isdecimal() and 0 < int(number) <= _LARGEST_SIZE):
        raise CommandError(
            f"--size takes an axis and a number from 1 to {_LARGEST_SIZE:,}, as in length=128, "
            f"but is {text}"
        )
    return axis, int(number)


def _check_output(output: Path, overwrite: bool) -> None:
    if output.is_file() and not is_ours(output):
        raise CommandError(
            f"{output} exists and was not written by this command, so it is never replaced; "
            "choose another name"
        )
    for path in (output, weights_of(output)):
        if path.is_file() and not overwrite:
            raise CommandError(f"{path} exists; pass --overwrite, or choose another name")


def _summary(record: dict[str, Any], verdict: Verdict | None, conversion: dict[str, Any]) -> str:
    rows = [
        [name, kind, _type_of(port), ", ".join(map(str, port["shape"]))]
        for kind in ("input", "output")
        for name, port in record[f"{kind}s"].items()
    ]
    parts: list[object] = [Table(["name", "", "dtype", "shape"], rows, [])]
    lines = [f"Wrote {' and '.join(record['files'])}."]
    if int8 := record["int8"]:
        parts += [quality_table({"int8": int8["quality"]})]
        lines += _int8_lines(int8)
        if int8["verdict"] in ("fair", "poor") and not conversion.get("int8"):
            lines.append("The folder was not prepared for int8; convert the original with --int8.")
    else:
        lines.append(
            "On inputs of other sizes, ONNX Runtime differs from PyTorch by at most "
            f"{record['error']:.1e} of an output's largest value."
        )
    if record["limits"]:
        lines.append(f"The file refuses to run unless {' and '.join(record['limits'])}.")
    if record["prompt"] is not None:
        lines.append(f"Each text must start with the prompt {record['prompt']!r}, and no other.")
    if record["library"]:
        lines.append(f"To run it, register the library {record['library']}")
    if verdict is None:
        lines.append("The folder has no verdict of this release; dyt eval gives one.")
    else:
        parts += stress_table(verdict)
        parts += [sample_lines("The worst examples:", verdict.samples)] if verdict.samples else []
        lines += verdict_lines(verdict)
    return "\n\n".join([*map(str, parts), "\n".join(map(printable, lines))])


def _type_of(port: dict[str, Any]) -> str:
    if "scale" not in port:
        return str(port["dtype"])
    return "{dtype}, scale {scale:.4g}, zero point {zero_point}".format(**port)


def _int8_lines(int8: dict[str, Any]) -> list[str]:
    lines = []
    for found in int8["leftovers"]:
        operators = ", ".join(f"{count} {name}" for name, count in found["operators"].items())
        lines.append(f"In {found['precision']}: {operators}; {found['reason']}.")
    lines = lines or ["Every operator runs in 8 bits."]
    lines.append(
        f"On {int8['data']}, against {_REFERENCES[int8['compared_with']]}, the file's verdict is: "
        f"{int8['verdict']}."
    )
    return lines
