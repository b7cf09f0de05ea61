"""dyt convert"""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dyt.cli import options
from dyt.cli.convert.request import Request
from dyt.cli.errors import one_line_errors
from dyt.cli.verdicts import exit_if_poor, sample_lines, stress_table, verdict_lines
from dyt.common.tables import printable
from dyt.report.tables import STAGES, quality_table, timing_table

_FOR_INT8 = (
    "It is prepared for int8. The verdict is on it in float32; the export scores its rounding."
)
_CARRIED = (
    "It is for inference, and its file is {:,.0f} MB larger than the original's in float32. "
    "To train or edit it, call dyt.restore_norms."
)


def convert(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Hugging Face name or a local folder. Of a converted one, distilling goes on.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to make.")],
    data: options.Data = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            help="How long to distil: 10 by default, and 0 only fits the layers. Loading, fitting, "
            "measuring and saving come on top."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many steps to distil, in place of --minutes. A run that is not interrupted "
            "then gives the same bytes each time, on one machine's CPU.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="Draws the examples to fit on, not the held-out ones.")
    ] = 0,
    keep: Annotated[
        list[str] | None,
        typer.Option(help="Leave these norms: a name, a pattern or a role. May be repeated."),
    ] = None,
    method: Annotated[
        Literal["auto", "carrier", "curve"],
        typer.Option(
            help="carrier loses little, and gives a model for inference. curve takes any model, "
            "and needs distilling. auto gives a post-norm model curves, and another the closer one."
        ),
    ] = "auto",
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(
            help="The type to tune for, and to measure quality in. By default the result suits "
            "all three, and is measured in float32. The folder holds float32."
        ),
    ] = None,
    int8: Annotated[
        bool,
        typer.Option(
            "--int8",
            help="Make a float model that any static int8 quantiser can take: its channels and "
            "tokens are all of one size.",
        ),
    ] = False,
    original: options.Original = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    prompt: options.Prompt = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Replace a trained model's norms with DyT, and distil it from the original.

    It saves the best model that it measured, in float32, with its tokenizer or processor, a model
    card, figures and conversion.json. If it is interrupted, the same command resumes it. Exit
    status 3 means that the folder is written, and the model is poor.
    """
    with one_line_errors():
        request = Request(
            model,
            minutes=minutes,
            steps=steps,
            seed=seed,
            data=data,
            column=column,
            encoding=encoding,
            prompt=prompt,
            device=device,
            keep=keep or [],
            method=method,
            dtype=dtype,
            original=original,
            int8=int8,
        )
        from dyt.cli.workspace import Workspace

        inputs = [Path(model), data, Path(original) if original else None]
        with Workspace(
            output, marker="conversion.json", overwrite=overwrite, resumes=True, inputs=inputs
        ) as work:
            from dyt.cli.convert.steps import Conversion

            conversion = Conversion(work, request)
            record = conversion.run()
        verdict = conversion.verdict
        samples = [sample_lines("The worst held-out examples:", verdict.samples)]
        if conversion.samples:
            samples.append(sample_lines("What the two models write:", conversion.samples))
        if as_json:
            print(*samples, *map(printable, verdict_lines(verdict)), sep="\n", file=sys.stderr)
            print(json.dumps(record, indent=1))
        else:
            quality, timing = quality_table(record["quality"]), timing_table(conversion.timing)
            lines = [*_what_was_made(record), *verdict_lines(verdict), *_what_next(record, output)]
            parts = [quality, *stress_table(verdict), *samples, timing]
            print(*parts, "\n".join(map(printable, lines)), sep="\n\n")
    exit_if_poor(record["verdict"])


def _what_was_made(record: dict[str, Any]) -> list[str]:
    stage = STAGES[record["saved"]]
    best = f"Saved the {stage} model, the best of those measured."
    lines = [
        f"Replaced {len(record['replaced'])} norms with DyT, by the method {record['method']}.",
        *(f"Left {name}: {reason}." for name, reason in record["kept"].items()),
        *([f"Saved the {stage} model.", _FOR_INT8] if record["int8"] else [best]),
    ]
    if record["method"] == "carrier":
        lines.append(_CARRIED.format(record["added_bytes"] / 1e6))
    return lines


def _what_next(record: dict[str, Any], output: Path) -> list[str]:
    export = f"To export it: dyt export {shlex.quote(str(output))} --int8 -o model.onnx"
    return [
        *([export] if record["int8"] else []),
        f"The report: {output / 'README.md'}",
        f"The model:  dyt.from_pretrained({str(output)!r})",
    ]
