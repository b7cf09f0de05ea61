"""The public interface: Python's names, and the commands."""

import typer

import dyt
import dyt.onnx
from dyt.cli import app

NAMES = [
    f"{module.__name__}.{name}"
    for module in (dyt, dyt.functional, dyt.onnx)
    for name in module.__all__
    if callable(getattr(module, name))
]
COMMANDS = typer.main.get_command(app).commands


def flags(command):
    return {flag for option in command.params for flag in option.opts if flag.startswith("-")}
