"""dyt convert"""

import json
import math
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dyt.cli import options
from dyt.cli.convert.request import Request
from dyt.cli.errors import one_line_errors
from dyt.common.tables import Table, printable
from dyt.report.tables import STAGES, number, quality_table, timing_table

_VERDICTS = {
    "close": "The converted model is close to the original on this data.",
    "fair": "The converted model is near the original, but not equal to it. Test it on your own "
    "task with dyt eval; to bring it closer, pass its folder to dyt convert.",
    "poor": "The result is POOR: the converted model is not a substitute for the original. Give it "
    "more --minutes or more --data, or --keep the norms that dyt rank names.",
    "undecided": "There is no verdict, as the held-out examples are too few to bear one. Pass more "
    "--data, or run dyt eval on other data.",
}
_CARRIED = (
    "It is for inference in {}, and its file is {:,.0f} MB larger than the original's in float32. "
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
            help="carrier loses little, takes pre-norm models, and gives a model for inference. "
            "curve takes any model, and needs distilling. auto keeps the closer one."
        ),
    ] = "auto",
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(
            help="The narrowest type that the result has to run in: float32 by default. Quality "
            "is measured in it; the folder holds float32."
        ),
    ] = None,
    int8: Annotated[
        bool,
        typer.Option(
            "--int8",
            help="Prepare for dyt export --int8: the last part of distilling has the rounding "
            "simulated, and quality is measured with it.",
        ),
    ] = False,
    original: options.Original = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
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
        worst = _worst_examples(conversion.worst_examples)
        worst = "\n\n".join([worst, *map(str, conversion.continuations)])
        if as_json:
            print(worst, file=sys.stderr)
            print(json.dumps(record, indent=1))
        else:
            print(_summary(record | {"timing": conversion.timing}, worst, output))
    if record["verdict"] == "poor":
        raise typer.Exit(options.POOR_STATUS)


def _worst_examples(examples: list[tuple[float | None, str]]) -> str:
    lines = (f"  {number(score)}  {printable(text)}" for score, text in examples)
    return "\n".join(["The worst examples of the saved model:", *lines])


def _stress_table(stress: dict[str, float | None]) -> Table:
    worst = max(stress, key=lambda name: math.inf if (x := stress[name]) is None else x)
    rows = [[name, number(value)] for name, value in stress.items()]
    return Table(["unusual inputs", "divergence, nats"], rows, [f"The worst case is: {worst}."])


def _summary(record: dict[str, Any], worst: str, output: Path) -> str:
    is_carried = record["method"] == "carrier"
    lines = [
        f"Replaced {len(record['replaced'])} norms with DyT, by the method {record['method']}.",
        *(f"Left {name}: {reason}." for name, reason in record["kept"].items()),
        f"Saved the {STAGES[record['saved']]} model, the best of those measured.",
        *([_CARRIED.format(record["dtype"], record["added_bytes"] / 1e6)] if is_carried else []),
        _VERDICTS[record["verdict"]],
        *(
            [f"To export it: dyt export {shlex.quote(str(output))} --int8 -o model.onnx"]
            if record["int8"]
            else []
        ),
        f"The report: {output / 'README.md'}",
        f"The model:  dyt.from_pretrained({str(output)!r})",
    ]
    stress = [_stress_table(record["stress"])] if record["stress"] else []
    parts = (quality_table(record["quality"]), *stress, worst, timing_table(record["timing"]))
    return "\n\n".join([*map(str, parts), "\n".join(map(printable, lines))])
