"""dyt convert"""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import dyt
from dyt.cli import options
from dyt.cli.exits import exit_if_poor, one_line_errors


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
        from dyt.cli import summaries

        result = dyt.convert_pretrained(
            model,
            output,
            data=data,
            minutes=minutes,
            steps=steps,
            seed=seed,
            keep=keep or [],
            method=method,
            dtype=dtype,
            int8=int8,
            original=original,
            column=column,
            encoding=encoding,
            prompt=prompt,
            device=device,
            overwrite=overwrite,
        )
        if as_json:
            verdict = summaries.as_text(summaries.verdict_lines(result.verdict))
            print(*summaries.conversion_samples(result), verdict, sep="\n", file=sys.stderr)
            print(json.dumps(result.record, indent=1))
        else:
            print(summaries.conversion_summary(result, output))
    exit_if_poor(result.verdict.name == "poor")
