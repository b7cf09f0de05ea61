"""Writes an ONNX file and its external weights atomically."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from dyt.common.files import flush, replacing

PRODUCER = "dyt"


def weights_of(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def is_ours(path: Path) -> bool:
    """Whether dyt wrote this file.

    ONNX opens with two bytes of IR version, and then field 2, its producer's name.
    """
    if path.suffix == ".tflite":
        from ai_edge_litert.schema_py_generated import Model

        content = path.read_bytes()
        is_litert = Model.ModelBufferHasIdentifier(content, 0)
        with contextlib.suppress(struct.error):
            return bool(is_litert and Model.GetRootAs(content).Description() == PRODUCER.encode())
        return False
    field = bytes([0x12, len(PRODUCER)]) + PRODUCER.encode()
    with path.open("rb") as file:
        return file.read(2 + len(field))[2:] == field


@contextlib.contextmanager
def staged(path: Path, suffixes: tuple[str, ...] = (".onnx",)) -> Iterator[Path]:
    """Yields a temporary path, whose file and weights move to `path` unless an error is raised."""
    # Both onnx and ONNX Runtime choose a format by the suffix.
    if path.suffix not in suffixes:
        raise ValueError(f"the output's name must end in {' or '.join(suffixes)}, but is {path}")
    for target in (path, weights_of(path)):
        if target.exists() and not target.is_file():
            raise ValueError(f"{target} exists and is not a file; choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        yield draft
        is_whole = not weights_of(draft).exists()
        leaves_old_weights = is_whole and path.exists() and is_ours(path)
        if not is_whole:
            flush(weights_of(draft))
            path.unlink(missing_ok=True)  # The old graph must never meet the new weights.
            weights_of(draft).replace(weights_of(path))
    if leaves_old_weights:
        weights_of(path).unlink(missing_ok=True)
