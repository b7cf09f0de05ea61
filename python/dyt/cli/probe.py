"""dyt probe"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import dyt
from dyt.cli import options
from dyt.cli.exits import one_line_errors
from dyt.common.progress import say, stage

_MARKER = "probe.json"
_COPIES_IN_MEMORY = 1.3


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
    with one_line_errors(), contextlib.ExitStack() as stack:
        from dyt.common.workspace import Workspace

        workspace = output and stack.enter_context(
            Workspace(output, marker=_MARKER, overwrite=overwrite, inputs=[Path(model), data])
        )
        from dyt.hub.opening import DataOptions, open_inputs

        wanted = DataOptions(data, column, encoding)
        subject, dataset, _ = open_inputs(model, wanted, device, copies=_COPIES_IN_MEMORY)
        chosen = (batch.inputs for batch in itertools.islice(dataset.everything(), batches))
        result = dyt.probe(subject.model, _with_progress(chosen, batches))
        source = wanted.description
        record = {**result.to_dict(), **subject.origin, "data": source}
        if workspace:
            from dyt.common.files import write_json
            from dyt.report.page import write_report

            write_json(workspace.result / _MARKER, record)
            with stage("Drawing") as update:
                write_report(
                    workspace.result,
                    result,
                    model=subject.title,
                    data=source,
                    token_name=subject.token_name if data is None else None,
                    progress=update,
                )
            workspace.publish()
        print(json.dumps(record, indent=1) if as_json else result)
        say(f"The report is {output / 'report.html'}" if output else "Pass -o DIR for the figures.")


def _with_progress(batches: Iterable[Any], most: int) -> Iterator[Any]:
    with stage("Probing") as update:
        for count, batch in enumerate(batches, 1):
            yield batch
            update(count / most)
