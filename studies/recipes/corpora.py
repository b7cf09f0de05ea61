"""Reads the study's public data sets. docs/measurements/training.md says where each comes from."""

from __future__ import annotations

import gzip
import hashlib
import math
import re
import struct
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dyt.data.discovery import DataError, survey
from dyt.data.media_files import read_clip
from dyt.data.records import open_text

WINDOW = 64  # bytes of text in one example
SIDE = 28
RATE = CLIP = 8000  # samples in a second, and in a clip
CLASSES = 10
_MAX_BYTES = 2**28
_FIRST_TRAINING_INDEX = 5
_DIGIT_NAME = re.compile(r"(\d)_.+_(\d+)")


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Tensor | slice) -> Examples:
        return Examples(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True)
class Corpus:
    training: Examples
    test: Examples

    def digest(self) -> str:
        """Of the test examples as read, so it does not depend on how the files were packed."""
        values = self.test.inputs.mul(16).round().long().numpy().tobytes()
        return f"{len(self.training)}-{hashlib.sha256(values).hexdigest()[:12]}"


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            is_packed = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if is_packed else path.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    if len(data) > _MAX_BYTES:
        raise DataError(f"{path} holds more than {_MAX_BYTES >> 20} MiB; pass a part of it")
    return data


def text(path: Path) -> Corpus:
    """Windows of UTF-8 bytes, from every offset. The last tenth is cut up for the test."""
    with open_text(path, most=_MAX_BYTES) as file:
        data = file.read().strip().encode()
    if len(data) < 20 * WINDOW:
        raise DataError(f"{path} has {len(data)} bytes of text, and {20 * WINDOW} are needed")
    ids = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    training, test = ids.tensor_split([len(ids) * 9 // 10])
    windows = training.unfold(0, WINDOW, 1), test.unfold(0, WINDOW, WINDOW)
    return Corpus(*(Examples(rows, rows) for rows in windows))


def _idx(folder: Path, name: str, item_shape: tuple[int, ...]) -> Tensor:
    paths = sorted(path for path in folder.glob(f"{name}[-.]idx?-ubyte*") if path.is_file())
    if not paths:
        raise DataError(f"{folder} is no folder with Fashion-MNIST's {name}-idx file in it")
    data, rank = _read(paths[0]), 1 + len(item_shape)
    header = struct.Struct(f">{1 + rank}I")
    kind, count, *shape = header.unpack_from(data.ljust(header.size))
    is_whole = count > 0 and len(data) == header.size + count * math.prod(item_shape)
    if kind != 0x800 + rank or tuple(shape) != item_shape or not is_whole:
        raise DataError(f"{paths[0]} is cut short, or is no IDX file of Fashion-MNIST's {name}")
    values = torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header.size)
    return values.view(count, *item_shape)


def fashion_mnist(folder: Path) -> Corpus:
    """Pictures of one channel, from -1 to 1."""

    def part(name: str) -> Examples:
        images = _idx(folder, f"{name}-images", (SIDE, SIDE))
        labels = _idx(folder, f"{name}-labels", ())
        if len(images) != len(labels) or labels.max() >= CLASSES:
            raise DataError(f"the {name} labels in {folder} do not belong to its pictures")
        return Examples(images[:, None] / 127.5 - 1, labels.long())

    return Corpus(part("train"), part("t10k"))


def spoken_digits(path: Path) -> Corpus:
    """One second of each DIGIT_SPEAKER_INDEX.wav at variance 1, from a folder or a tar file."""
    if path.is_file():
        with tempfile.TemporaryDirectory() as folder:
            _unpack(path, Path(folder))
            return spoken_digits(Path(folder))
    parts: dict[bool, list[tuple[Tensor, int]]] = {False: [], True: []}
    files = (file for file, why_skipped in survey(path, "audio").items() if not why_skipped)
    for file in sorted(files, key=lambda file: file.name):
        if not (match := _DIGIT_NAME.fullmatch(file.stem)):
            raise DataError(f"{file.name} is not named DIGIT_SPEAKER_INDEX, as in 7_a_12.wav")
        clip = torch.from_numpy(read_clip(file, 0, RATE))[:CLIP]
        clip = torch.nn.functional.pad(clip - clip.mean(), (0, CLIP - len(clip)))
        is_test = int(match[2]) < _FIRST_TRAINING_INDEX
        parts[is_test].append((clip / (clip.std() + 1e-7), int(match[1])))
    if not all(parts.values()):
        raise DataError("the recordings need indices both below 5, for the test, and from 5 up")
    columns = (zip(*pairs, strict=True) for pairs in parts.values())
    return Corpus(*(Examples(torch.stack(x), torch.tensor(y)) for x, y in columns))


def _unpack(archive: Path, folder: Path) -> None:
    """Writes each file under its last name alone, so that nothing lands outside the folder."""
    try:
        with tarfile.open(archive) as tar:
            size = 0
            for member in tar:
                if (size := size + member.size) > _MAX_BYTES:
                    raise DataError(f"{archive} holds more than {_MAX_BYTES >> 20} MiB")
                if member.isfile() and (file := tar.extractfile(member)):
                    (folder / Path(member.name).name).write_bytes(file.read())
    except (tarfile.TarError, OSError, EOFError, zlib.error):
        raise DataError(f"{archive} is no whole tar file; pass one, or a folder") from None
    if not any(folder.glob("*.[wW][aA][vV]")):
        raise DataError(f"{archive} has no WAV files in it")
