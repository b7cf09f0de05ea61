"""dyt eval"""

import json
import sys
from typing import Annotated

import typer

from dyt.cli import options
from dyt.cli.exits import exit_if_poor, one_line_errors

VERSION = 1  # of what --json prints


def evaluate(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A converted model's folder.")],
    original: options.Original = None,
    data: options.Data = None,
    label: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column with each example's class, score, target text or transcript. For "
            "pictures or audio it is in their Parquet file, or in a metadata.csv or "
            "metadata.jsonl beside them with a column file_name; --label folder takes the name of "
            "each file's folder.",
        ),
    ] = None,
    examples: Annotated[
        int, typer.Option(min=1, help="The most examples to score, drawn with a fixed seed.")
    ] = 2000,
    column: options.Column = None,
    encoding: options.Encoding = None,
    prompt: options.Prompt = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Compare a converted model with its original on your data, in the task's own measure.

    With --label: a classifier's accuracy, Spearman's correlation for scored pairs of texts, a
    speech model's word error rate, or an encoder-decoder's perplexity. A language model's
    perplexity needs no label. Closeness to the original is always given, with its verdict; exit
    status 3 means that it is poor. The model runs in the dtype that it was converted for. Of a
    folder with splits, the test and validation files are read. Of the data that the model was
    fitted on, only the held-out examples are scored.

    For each measure the JSON has original, converted and difference, each with its 95% interval.
    The worst examples then go to stderr.
    """
    with one_line_errors():
        from dyt.cli.summaries import as_text, sample_lines, verdict_lines, worst_table
        from dyt.data.example import DataOptions
        from dyt.report.result_tables import stress_table
        from dyt.trained.pipeline.scoring import score_folder

        wanted = DataOptions(data, column, encoding, prompt)
        found = score_folder(folder, original, wanted, label, examples, device)
        result, verdict = found.evaluation, found.verdict
        if found.labelled:
            worst: object = worst_table(result.worst, found.labelled)
        else:
            worst = sample_lines("The worst examples:", verdict.samples)
        lines = as_text([f"Measured in {found.dtype}.", *verdict_lines(verdict)])
        if as_json:
            print(worst, lines, sep="\n", file=sys.stderr)
            facts = {"version": VERSION, "examples": result.examples, "dtype": found.dtype}
            print(json.dumps({**facts, **result, **verdict.as_json()}, indent=1))
        else:
            print(result, *stress_table(verdict), worst, lines, sep="\n\n")
    exit_if_poor(verdict.name == "poor")
