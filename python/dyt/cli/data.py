"""dyt data"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dyt.cli import options
from dyt.cli.exits import one_line_errors
from dyt.common.errors import UserError
from dyt.common.tables import printable
from dyt.data.example import DataOptions

VERSION = 1  # of what --json prints
_FIRST, _FILES_SHOWN, _CHARACTERS_SHOWN = 5, 10, 200


def data(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", readable=False, help="A file, or a folder of data.")
    ],
    column: options.Column = None,
    encoding: options.Encoding = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Read as this model would: its kind of file, one text or a pair, and its chat "
            "template. No weights are fetched. By default, the most common kind of file is read."
        ),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(
            help="A folder for the inputs of --model, as NAME.npy, which dyt-onnx reads. It takes "
            "4,096 examples and 1 GB at most, and loads the model."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show what --data would read from a file or a folder, and what it would skip.

    The JSON has the files that are read, those skipped with the reason for each, the column, the
    encoding, the number of examples, and the first of them.
    """
    with one_line_errors():
        if save and model is None:
            raise UserError("--save writes one model's inputs; name it with --model")
        wanted, shapes = DataOptions(path, column, encoding), None
        if model is None:
            from dyt.data.reading import read, usual_modality

            found = read(
                path, usual_modality(path), split="train", column=column, encoding=encoding
            )
            found.check_media()
        else:
            from dyt.export.arrays import read_and_save

            found, shapes = read_and_save(model, wanted, save, overwrite)
        texts = found.texts or list(map(str, found.examples))
        record: dict[str, Any] = {
            "version": VERSION,
            "files": list(map(str, found.files)),
            "skipped": {str(file): reason for file, reason in found.skipped.items()},
            "column": found.column,
            "encoding": found.encoding,
            "examples": found.count,
            "first": texts[:_FIRST],
        }
        lines = [
            *found.summary(),
            *_listed("Read", list(map(str, found.files))),
            *_listed("Skipped", [f"{file} ({why})" for file, why in found.skipped.items()]),
            *_listed("First", [text[:_CHARACTERS_SHOWN] for text in texts[:_FIRST]]),
        ]
        if save and shapes is not None:
            record["saved"] = shapes
            saved = [f"{save / name}.npy {tuple(shape)}" for name, shape in shapes.items()]
            lines += _listed("Saved", saved)
        print(json.dumps(record, indent=1) if as_json else "\n".join(map(printable, lines)))


def _listed(title: str, items: list[str]) -> list[str]:
    more = [f"and {len(items) - _FILES_SHOWN:,} more"] if len(items) > _FILES_SHOWN else []
    return (
        ["", f"{title}:", *(f"  {item}" for item in items[:_FILES_SHOWN] + more)] if items else []
    )
