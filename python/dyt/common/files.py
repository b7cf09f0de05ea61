"""Writes files atomically: whenever the process dies, a file is the old one or the new one."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a draft of the same name, which replaces `path` unless an error is raised.

    The draft has a folder to itself, in `scratch` or else beside `path`.
    """
    parent = scratch or path.parent
    with tempfile.TemporaryDirectory(prefix="dyt-", suffix=".partial", dir=parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        flush(draft)
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


def write_json(path: Path, values: object) -> None:
    write_text(path, json.dumps(values, indent=1, allow_nan=False) + "\n")
