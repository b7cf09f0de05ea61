"""dyt probe"""

import json
from pathlib import Path
from typing import Annotated

import typer

from dyt.cli import options
from dyt.cli.exits import one_line_errors
from dyt.common.progress import say
from dyt.data.example import DataOptions


def probe(
    model: options.Model,
    data: options.Data = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for the JSON, figures and HTML report."),
    ] = None,
    batches: Annotated[
        int,
        typer.Option(
            min=1,
            help="The most batches to look at: on a CPU, of 512 tokens, 4 pictures or a clip.",
        ),
    ] = 32,
    column: options.Column = None,
    encoding: options.Encoding = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show the curve of each norm in a trained model, and how well each squash fits it.

    Of a converted model, it shows how saturated each DyT is. The folder gets report.html, which
    holds all figures and needs no other file, probe.json, and the figures as PNG. Tokens of --data
    are shown by their position only.
    """
    with one_line_errors():
        from dyt.trained.pipeline.probe_report import probe_pretrained

        wanted = DataOptions(data, column, encoding)
        result, record = probe_pretrained(model, wanted, output, batches, device, overwrite)
        print(json.dumps(record, indent=1) if as_json else result)
        say(f"The report is {output / 'report.html'}" if output else "Pass -o DIR for the figures.")
