"""Turns each way in which a command can fail into one line and an exit status."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator

import typer

from dyt.common.errors import UserError, install_advice, resource_problem
from dyt.common.tables import printable

_POOR_STATUS = 3


def exit_if_poor(is_poor: bool) -> None:
    if is_poor:
        raise typer.Exit(_POOR_STATUS)


def _explain(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if problem := resource_problem(error):
        return problem
    if isinstance(error, ModuleNotFoundError) and error.name:
        # transformers brings typer along, so the command can start without the rest of its extra.
        return f"{error.name} is missing; install it, or {install_advice('cli')}"
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, (ValueError, OSError, FloatingPointError)):
        return str(error)
    return f"{type(error).__name__}: {error} (set DYT_TRACEBACK=1 to see where)"


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale may lack the user's own characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print(f"dyt: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        raise typer.Exit(130) from None
    except Exception as error:
        if os.environ.get("DYT_TRACEBACK"):
            raise
        print(f"dyt: {printable(' '.join(_explain(error).split()))}", file=sys.stderr)
        raise typer.Exit(1) from None
