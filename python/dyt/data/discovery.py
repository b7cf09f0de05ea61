"""Finds the files that a --data path stands for, and says why each other file is skipped."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
JSON, ARROW = (".jsonl", ".ndjson", ".json"), (".parquet", ".arrow", ".feather")
CODE = (".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".java", ".js", ".ts", ".go", ".rs")
SUFFIXES = {
    "text": (".txt", ".text", ".md", ".csv", ".tsv", *JSON, *ARROW, *CODE),
    "image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif", ".au"),
}
MAX_FILES = 1_000_000
_MODALITIES = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
_ABOUT = r"(readme|licen[cs]e|changelog)(\.\w+)?|(dataset_(infos?|dict)|state)\.json|cache-.*arrow"
_SPLITS = {"train": "train(ing)?", "test": "test|val|valid|validation|dev"}


class DataError(ValueError):
    """The user's data cannot be used. The message names the file and the cause."""


def suffix_of(path: Path) -> str:
    """Of the file inside, if this one is compressed."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def modality_of(path: Path) -> str | None:
    return _MODALITIES.get(suffix_of(path))


def survey(path: Path, modality: str, split: str | None = None) -> dict[Path, str]:
    """Each file, and why it is skipped, or "". `split` is the one to read, if there are two."""
    reasons, wanted = dict.fromkeys(walk(path), ""), SUFFIXES[modality]
    if modality not in map(modality_of, reasons):  # The Hub packs pictures and audio in tables.
        wanted += ARROW
    if not path.is_dir() and modality_of(path) and suffix_of(path) not in wanted:
        raise DataError(f"{path} is {modality_of(path)} data, but the model reads {modality}")
    for file in reasons if path.is_dir() else ():
        if re.fullmatch(_ABOUT, file.name.lower()):
            reasons[file] = "it describes the data"
        elif suffix_of(file) not in wanted:
            reasons[file] = f"not {modality}"
    files = [file for file, reason in reasons.items() if not reason]
    if not files:
        raise DataError(f"{path} has no {modality} files ({', '.join(SUFFIXES[modality])})")
    # A dataset has its loading script, and a repository of code has its lists and settings.
    kinds = ([f for f in files if (suffix_of(f) in CODE) == code] for code in (True, False))
    lesser = min(kinds, key=lambda kind: (sum(f.stat().st_size for f in kind), len(kind)))
    reasons |= dict.fromkeys(lesser, "code and other text are not mixed; the larger part is read")
    parts = {
        name: [
            f for f in files if re.search(rf"(?i)(\b|_)({word})(\b|_)", str(f.relative_to(path)))
        ]
        for name, word in _SPLITS.items()
    }
    if split and (kept := {file for file in parts.pop(split) if not reasons[file]}):
        reasons |= {f: f"not the {split} split" for f in parts.popitem()[1] if f not in kept}
    return reasons


def walk(path: Path) -> Iterator[Path]:
    """Follows links, each folder once. Leaves out what is hidden, and dyt's own outputs."""
    if not path.exists():
        raise DataError(f"the data {path} does not exist")
    seen, waiting, count = set(), [path], 0
    while waiting:
        if not (entry := waiting.pop()).is_dir():
            if (count := count + 1) > MAX_FILES:
                raise DataError(f"{path} has more than {MAX_FILES:,} files; pass a part of it")
            yield entry
        elif entry.resolve() not in seen:
            seen.add(entry.resolve())
            names = sorted(os.listdir(entry), reverse=True)
            if {"conversion.json", "probe.json"}.isdisjoint(names) and entry.suffix != ".partial":
                waiting += (entry / n for n in names if not n.startswith((".", "__MACOSX")))


def check_downloaded(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data; run git lfs pull")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
