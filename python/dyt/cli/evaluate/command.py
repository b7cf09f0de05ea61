"""dyt eval"""

import json
import sys
from typing import Annotated, Any

import typer

import dyt
from dyt.cli import options
from dyt.cli.errors import one_line_errors
from dyt.cli.progress import say
from dyt.common.tables import Table

VERSION = 1  # of what --json prints
_COPIES_IN_MEMORY = 2.4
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
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Compare a converted model with its original on your data, in the task's own measure.

    With --label: a classifier's accuracy, Spearman's correlation for scored pairs of texts, a
    speech model's word error rate, or an encoder-decoder's perplexity. A language model's
    perplexity needs no label. Closeness to the original is always given. Of a folder with splits,
    the test and validation files are read.

    For each measure the JSON has original, converted and difference, each with its 95% interval.
    The worst examples then go to stderr.
    """
    with one_line_errors():
        from dyt.cli import inputs, models, origin, reading
        from dyt.cli.evaluate.examples import Examples

        record = origin.read_record(folder)
        source = origin.find_original(folder, record, original)
        subject = inputs.open_model(
            source.name, data, device, copies=_COPIES_IN_MEMORY, revision=source.revision
        )
        origin.check_original(folder, record, subject)
        found = inputs.read_for(
            subject, data, "test", column=column, encoding=encoding, label=label
        )
        if found and reading.fingerprint(found.digests()) in _fitted_on(record):
            say("The model was fitted on this data, so it will do worse on any other.")
        chosen = Examples(subject, found, label, examples)
        result = dyt.evaluate(
            models.load_converted(folder, subject.model.device),
            subject.model,
            chosen.batches(),
            chosen.labels,
            embed=subject.embed,
            processor=chosen.processor,
        )
        worst = _worst_table(result, chosen.names)
        if as_json:
            print(worst, file=sys.stderr)
        summary = {"version": VERSION, "examples": result.examples, **result}
        print(json.dumps(summary, indent=1) if as_json else f"{result}\n\n{worst}")


def _fitted_on(record: dict[str, Any]) -> list[str | None]:
    return [run.get("data_fingerprint") for run in (*record.get("earlier", []), record)]


def _worst_table(result: Any, names: list[str]) -> Table:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else str(value)[:_CHARACTERS_SHOWN]

    keys = [key for key in ("label", "original", "converted") if result.worst[0][key] is not None]
    rows = [[*(cell(row[key]) for key in keys), cell(names[row["index"]])] for row in result.worst]
    return Table([*keys, "the worst examples"], rows, numeric=False)
