"""dyt convert"""

import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dyt.cli import options
from dyt.cli.errors import CommandError, one_line_errors
from dyt.common.tables import printable
from dyt.report.tables import STAGES, number, quality_table, timing_table

_POOR_STATUS = 3
_VERDICTS = {
    "close": "The converted model is close to the original on this data.",
    "fair": "The converted model is near the original, but not equal to it. Test it on your own "
    "task before you rely on it; more --minutes bring it closer.",
    "poor": "The result is POOR: the converted model is not a substitute for the original. Give it "
    "more --minutes or more --data, or --keep some of its norms.",
}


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
            )
            record = conversion.run()
        worst = _worst_examples(conversion.worst_examples)
        if as_json:
            print(worst, file=sys.stderr)
        print(json.dumps(record, indent=1) if as_json else _summary(record, worst, output))
    if record["verdict"] == "poor":
        raise typer.Exit(_POOR_STATUS)


def _worst_examples(examples: list[tuple[float | None, str]]) -> str:
    lines = (f"  {number(score)}  {printable(text)}" for score, text in examples)
    return "\n".join(["The worst examples of the saved model:", *lines])


def _summary(record: dict[str, Any], worst: str, output: Path) -> str:
    lines = [
        f"Replaced {len(record['replaced'])} norms with DyT.",
        *(f"Left {name}: {reason}." for name, reason in record["kept"].items()),
        f"Saved the {STAGES[record['saved']]} model, the best of those measured.",
        _VERDICTS[record["verdict"]],
        f"The curves: {output / 's-curves.png'}",
        f"The model:  dyt.from_pretrained({str(output)!r})",
    ]
    parts = (quality_table(record["quality"]), worst, timing_table(record["timing"]))
    return "\n\n".join([*map(str, parts), "\n".join(map(printable, lines))])
