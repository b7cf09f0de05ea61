"""dyt convert"""

import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dyt.cli import options
from dyt.cli.errors import CommandError, one_line_errors
from dyt.common.tables import Table, printable
from dyt.report.tables import STAGES, number, quality_table, timing_table

_POOR_STATUS = 3
_VERDICTS = {
    "close": "The converted model is close to the original on this data.",
    "fair": "The converted model is near the original, but not equal to it. Test it on your own "
    "task before you rely on it; more --minutes bring it closer.",
    "poor": "The result is POOR: the converted model is not a substitute for the original. Give it "
    "more --minutes or more --data, or --keep some of its norms.",
}
_CARRIED = (
    "It is for inference in {}, and its file is {:,.0f} MB larger than the original's in float32. "
    "To train or edit it, call dyt.restore_norms."
)


def convert(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to make.")],
    data: options.Data = None,
    minutes: Annotated[
        float, typer.Option(help="How long to distil. 0 fits the layers and no more.")
    ] = 10,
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
        Literal["float32", "float16", "bfloat16"],
        typer.Option(
            help="The narrowest type that the result has to run in. Quality is measured in it; "
            "the folder holds float32."
        ),
    ] = "float32",
    column: options.Column = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Replace a trained model's norms with DyT, and distil it from the original.

    If it is interrupted, the same command resumes it. Exit status 3 means that the folder is
    written, and the model is poor.
    """
    with one_line_errors():
        if not 0 <= minutes < math.inf:
            raise CommandError(f"--minutes must be 0 or more, but is {minutes}")
        from dyt.cli.workspace import Workspace

        inputs = [Path(model), data]
        with Workspace(
            output, marker="conversion.json", overwrite=overwrite, resumes=True, inputs=inputs
        ) as work:
            from dyt.cli.convert.steps import Conversion

            conversion = Conversion(
                work,
                model,
                data=data,
                column=column,
                device=device,
                minutes=minutes,
                keep=keep or [],
                method=method,
                dtype=dtype,
            )
            record = conversion.run()
        worst = _worst_examples(conversion.worst_examples)
        worst = "\n\n".join([worst, *map(str, conversion.continuations)])
        if as_json:
            print(worst, file=sys.stderr)
        print(json.dumps(record, indent=1) if as_json else _summary(record, worst, output))
    if record["verdict"] == "poor":
        raise typer.Exit(_POOR_STATUS)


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
        f"The curves: {output / 's-curves.png'}",
        f"The model:  dyt.from_pretrained({str(output)!r})",
    ]
    stress = [_stress_table(record["stress"])] if record["stress"] else []
    parts = (quality_table(record["quality"]), *stress, worst, timing_table(record["timing"]))
    return "\n\n".join([*map(str, parts), "\n".join(map(printable, lines))])
