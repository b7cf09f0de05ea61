"""Opens a file as text, whatever its compression and encoding."""

from __future__ import annotations

import io
import lzma
import tempfile
from pathlib import Path

import chardet
import pyarrow

from dyt.data.discovery import DataError

MAX_BYTES = 256 * 2**20
TOO_LARGE = f"takes the data past {MAX_BYTES >> 20} MiB, unpacked; pass a part of it"
_BLOCK = 2**20
_IN_USE = chardet.EncodingEra.MODERN_WEB


def open_text(path: Path, encoding: str | None = None, most: float = MAX_BYTES) -> io.TextIOWrapper:
    """An unpacked copy of `most` bytes at most, which can be read twice though `path` is a pipe."""
    copy, kind = tempfile.TemporaryFile(), path.suffix.lower()  # noqa: SIM115
    codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}.get(kind)
    with lzma.open(path) if kind == ".xz" else path.open("rb") as file:
        stream = pyarrow.input_stream(file, codec) if codec else file
        while block := stream.read(_BLOCK):
            if max(copy.tell() + len(block), path.stat().st_size) > most:
                raise DataError(f"{path} {TOO_LARGE}")
            copy.write(block)
    copy.seek(0)
    encoding = encoding or chardet.detect(copy.read(_BLOCK), encoding_era=_IN_USE)["encoding"]
    if encoding is None:
        raise DataError(f"{path} is not text in a known encoding; name one with --encoding")
    copy.seek(0)
    return io.TextIOWrapper(copy, "utf-8" if encoding == "ascii" else encoding, errors="replace")
