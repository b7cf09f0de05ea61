"""Errors that the user can put right, and how to tell them from a model that rejects an input."""

from __future__ import annotations

import contextlib
import errno
import warnings
from collections.abc import Iterator

USE_PYTHON = "load it yourself, and use dyt.probe, dyt.calibrate and dyt.distill"
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "File too large")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory", "bad_alloc")

NOT_CARRIED = (
    "the method carrier stores each token's scale in bits that int8 does not have; "
    "convert the original with --int8, which takes the method curve"
)


class UserError(ValueError):
    """The message is all that the user needs."""


def install_advice(*extras: str) -> str:
    """A clause for a message. The name on PyPI is not ours, so no advice may use it."""
    target = f"'.[{','.join(extras)}]'" if extras else "."
    return f"run pip install {target} in a clone of dyt, which is not on PyPI"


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


@contextlib.contextmanager
def trying_input() -> Iterator[list[str]]:
    """For running the user's model on an input that dyt chose, and that the model may reject.

    The list then gets the first line of the error. A model may raise anything for such an input,
    but a lack of memory or an undefined name is never the input's fault, and is raised.
    """
    rejections: list[str] = []
    try:
        yield rejections
    except Exception as error:
        if isinstance(error, NameError) or resource_problem(error):
            raise
        rejections.append(f"{type(error).__name__}: {error}".splitlines()[0])


@contextlib.contextmanager
def trying_quietly() -> Iterator[None]:
    """Suppresses errors and warnings, for a forward pass on made-up inputs that may not fit."""
    with warnings.catch_warnings(), trying_input():
        warnings.simplefilter("ignore")
        yield
