"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a local folder.")
]
Data = Annotated[
    Path | None,
    typer.Option(
        readable=False,
        help="A file or a folder: text, JSON, CSV, Parquet, Arrow, pictures or audio. dyt data "
        "shows what is read. Without it, a text model gets built-in text.",
    ),
]
Column = Annotated[
    str | None,
    typer.Option(
        help="The column or field that holds the text, or those of a pair, as in a,b. Columns "
        "with no header are named 1, 2 and so on."
    ),
]
Prompt = Annotated[
    str | None,
    typer.Option(
        help="What goes before each text: the name of one of the model's prompts or tasks, or the "
        "text itself. By default all of the model's own are used in turn."
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(help="That of the text files, such as utf-8 or cp1250. By default it is guessed."),
]
Original = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="The model that the folder was converted from. Needed unless the folder names one on "
        "the Hub.",
    ),
]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if any.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier output of this command.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]
