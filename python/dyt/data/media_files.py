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
from typing import Any

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dyt.data.files import ARROW, DataError, check_downloaded, digest
from dyt.data.records import Reader

CLIP_SECONDS = 8
# Shorter clips vanish in a speech model's convolutions.
_MIN_SECONDS = 0.1
_UNKNOWN_LENGTH = 2**62
_WHITES = (1, 255, 4095, 65535)


def unpacked(files: list[Path]) -> dict[Path, dict[str, Any]]:
    """Each picture or recording as a file, with its row if it came out of a table of the Hub."""
    if files[0].suffix.lower() not in ARROW:
        return {file: {} for file in files}
    folder, reader, rows = Path(tempfile.mkdtemp(prefix="dyt-")), Reader(), {}
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for number, (file, row) in enumerate((f, row) for f in files for row in reader.records(f)):
        packed = [
            name for name, cell in row.items() if isinstance(cell, dict) and cell.get("bytes")
        ]
        if not packed:
            raise DataError(f"{file} has a row with no picture or recording in it")
        (path := folder / f"row-{number + 1}").write_bytes(row.pop(packed[0])["bytes"])
        rows[path] = row
    return rows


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
    if image.mode.startswith("I") or image.mode == "F":  # These do not say which value is white.
        values = np.asarray(image, dtype=np.float64)
        white = next((white for white in _WHITES if values.max() <= 1.5 * white), None)
        if white is None or values.min() < -white / 2:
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
