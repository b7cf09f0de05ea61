"""The command line. Each command is a module that imports its heavy libraries when it runs."""

import typer

from dyt.cli.bench import bench
from dyt.cli.convert import convert
from dyt.cli.export import export
from dyt.cli.info import info
from dyt.cli.probe import probe

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Transformers without normalisation: y = weight * tanh(alpha * x) + bias."""


app.command()(probe)
app.command()(convert)
app.command()(export)
app.command()(bench)
app.command()(info)
