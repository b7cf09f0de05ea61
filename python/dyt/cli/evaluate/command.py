"""dyt eval"""

import json
import sys
from typing import Annotated, Any

import typer

from dyt.cli import options
from dyt.cli.errors import one_line_errors
from dyt.cli.verdicts import exit_if_poor, sample_lines, stress_table, verdict_lines
from dyt.common.tables import Table, printable

VERSION = 1  # of what --json prints
_CHARACTERS_SHOWN = 100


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
        from dyt.cli.evaluate.scoring import score_folder
        from dyt.cli.inputs import DataOptions

        wanted = DataOptions(data, column, encoding, prompt)
        found = score_folder(folder, original, wanted, label, examples, device)
        result, verdict = found.evaluation, found.verdict
        if found.labelled:
            worst: object = _worst_table(result.worst, found.labelled)
        else:
            worst = sample_lines("The worst examples:", verdict.samples)
        lines = "\n".join(map(printable, [f"Measured in {found.dtype}.", *verdict_lines(verdict)]))
        if as_json:
            print(worst, lines, sep="\n", file=sys.stderr)
            facts = {"version": VERSION, "examples": result.examples, "dtype": found.dtype}
            print(json.dumps({**facts, **result, **verdict.as_json()}, indent=1))
        else:
            print(result, *stress_table(verdict), worst, lines, sep="\n\n")
    exit_if_poor(verdict.name)


def _worst_table(worst: list[dict[str, Any]], names: list[str]) -> Table:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else str(value)[:_CHARACTERS_SHOWN]

    keys = [key for key in ("label", "original", "converted") if worst[0][key] is not None]
    rows = [[*(cell(row[key]) for key in keys), cell(names[row["index"]])] for row in worst]
    return Table([*keys, "the worst examples"], rows, numeric=False)
