"""Reads pictures as RGB, and recordings as mono at the model's rate."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dyt.data.discovery import ARROW, DataError, check_downloaded, digest, suffix_of
from dyt.data.example import Example
from dyt.data.labels import class_names, read_label, without_hidden_labels
from dyt.data.records import Reader, Record

CLIP_SECONDS = 8
# Shorter clips vanish in a speech model's convolutions.
_MIN_SECONDS = 0.1
_UNKNOWN_LENGTH = 2**62
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TIFF_BITS = 258  # the tag BitsPerSample


def media_examples(files: list[Path], beside: list[Path], label: str | None) -> list[Example]:
    """Labels come from a file's own row, from a metadata table `beside` it, or from its folder."""
    is_packed = suffix_of(files[0]) in ARROW
    tables = files if is_packed else [f for f in beside if label and f.name.lower() in _METADATA]
    examples = {} if is_packed else {file: Example(file=file) for file in files}
    reader = Reader(columns=["file_name", label or ""], is_text=False)
    columns: Record = {}
    for table in tables:
        rows = dict((_unpacked if is_packed else _listed)(table, reader.records(table)))
        classes = class_names(table, label) if label else []
        where, labelled = f"{table}: column {label!r}", []
        for file, row in rows.items():
            if is_packed or file in examples:
                columns |= row
                cell = row.get(label) if label else None
                labelled.append(Example(file=file, label=read_label(cell, classes, where)))
        examples |= {e.file: e for e in without_hidden_labels(labelled) if e.file}
    if label is None or label in columns:
        return list(examples.values())
    if label == "folder" and not is_packed:
        return [Example(file=file, label=file.parent.name) for file in files]
    raise DataError(
        f"the data has no column {label!r}; use one of {[*columns] + ['folder'] * (not is_packed)}"
        f", or add a metadata.csv with the columns file_name and {label}"
    )


def packed_column(row: Record) -> str | None:
    """The one with a picture or a recording, as the Hub packs them."""
    return next(
        (n for n, cell in row.items() if isinstance(cell, dict) and cell.get("bytes")), None
    )


def _unpacked(table: Path, rows: Iterator[Record]) -> Iterator[tuple[Path, Record]]:
    folder = Path(tempfile.mkdtemp(prefix="dyt-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for number, row in enumerate(rows, 1):
        if (name := packed_column(row)) is None:
            raise DataError(f"{table} has a row with no picture or recording in it")
        (file := folder / f"{table.stem}-row-{number}").write_bytes(row.pop(name)["bytes"])
        yield file, row


def _listed(table: Path, rows: Iterator[Record]) -> Iterator[tuple[Path, Record]]:
    return ((table.parent / str(row.get("file_name")), row) for row in rows)


def identify(path: Path) -> str:
    """A digest of the size and the first MiB, which a new name or date does not change."""
    with path.open("rb") as file:
        check_downloaded(path, start := file.read(2**20))
    return digest(b"%d " % path.stat().st_size + start)


@contextlib.contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    except Exception as error:  # Each decoder fails in its own way.
        raise DataError(f"cannot read {path} as {what}: {error}") from None


def read_image(path: Path) -> Image.Image:
    """Upright, 8 bits a channel, and over white where it is transparent."""
    with _reading(path, "a picture"), Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        bits = file.tag_v2[_TIFF_BITS][0] if hasattr(file, "tag_v2") else 16
    if image.mode.startswith("I") or image.mode == "F":
        white = 1 if image.mode == "F" else 2**bits - 1
        values = np.asarray(image, dtype=np.float64)
        if white > 2**16 or not -white / 2 <= values.min() <= values.max() <= 1.5 * white:
            span = f"{values.min():g} to {values.max():g}"
            raise DataError(f"{path} has values from {span}; save it with 8 or 16 bits a channel")
        image = Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def count_pictures(path: Path) -> int:
    """One. It reads the header, so that a bad file is found before the long work."""
    with _reading(path, "a picture"), Image.open(path):
        return 1


class _Recording(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """A FLAC that was written to a pipe claims to be endless, and fails on a seek."""
        return bool(super().seekable() and self.frames < _UNKNOWN_LENGTH)


def count_clips(path: Path) -> int:
    """How many clips `read_clip` cuts the recording into."""
    with _reading(path, "audio"), _Recording(os.fsencode(path)) as file:
        frames = file.frames if file.seekable() else sum(iter(lambda: len(file.read(2**16)), 0))
        if frames == 0:
            raise ValueError("it has no sound in it")
        return int(max(frames / file.samplerate - 1, 0) // CLIP_SECONDS) + 1


def read_clip(
    path: Path, index: int, rate: int, seconds: int = CLIP_SECONDS
) -> NDArray[np.float32]:
    with _reading(path, "audio"), _Recording(os.fsencode(path)) as file:
        length, file_rate = seconds * file.samplerate, file.samplerate
        if file.seekable():
            file.seek(index * length)
        for _ in range(1 if file.seekable() else index + 1):
            samples = file.read(length, dtype="float32", always_2d=True).mean(axis=1)
    if not np.isfinite(samples).all():
        raise DataError(f"{path} has samples that are NaN or infinite")
    if file_rate != rate:
        samples = soxr.resample(samples, file_rate, rate)
    return np.pad(samples, (0, max(int(_MIN_SECONDS * rate) - len(samples), 0)))
