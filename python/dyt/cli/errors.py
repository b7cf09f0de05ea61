"""Turns each way in which a long command can fail into one line and an exit status."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator

import typer

from dyt.common.installing import install_advice
from dyt.common.tables import printable

USE_PYTHON = "load it yourself, and use dyt.probe, dyt.calibrate and dyt.distill"
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc")

NOT_CARRIED = (
    "the method carrier stores each token's scale in bits that int8 does not have; "
    "convert the original with --int8, which takes the method curve"
)


class CommandError(Exception):
    """The message is all that the user needs."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def statuses(error: BaseException) -> set[int]:
    """The HTTP statuses behind an error."""
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return {getattr(response, "status_code", 0) for response in responses}


def resource_problem(error: BaseException) -> str | None:
    """Libraries wrap these two in errors of their own, and keep only the words."""
    for cause in causes(error):
        full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if full or any(words in str(cause) for words in _DISK_FULL):
            return "the disk is full; free some space, and run the same command again"
        if isinstance(cause, MemoryError) or any(words in str(cause) for words in _OUT_OF_MEMORY):
            return "out of memory; use a machine with more, or a smaller model"
    return None


def _explain(error: Exception) -> str:
    if isinstance(error, CommandError):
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
