"""The command line. Each command is a module that imports its heavy libraries when it runs."""

from typing import Annotated

import typer

import dyt
from dyt.cli.bench import bench
from dyt.cli.build_node import build_node
from dyt.cli.convert import convert
from dyt.cli.data import data
from dyt.cli.evaluate import evaluate
from dyt.cli.export import export
from dyt.cli.info import info
from dyt.cli.probe import probe
from dyt.cli.rank import rank

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dyt {dyt.__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Transformers without normalisation: y = weight * tanh(alpha * x) + bias."""


app.command()(data)
app.command()(probe)
app.command()(convert)
app.command("eval")(evaluate)
app.command()(rank)
app.command()(export)
app.command()(bench)
app.command()(build_node)
app.command()(info)
