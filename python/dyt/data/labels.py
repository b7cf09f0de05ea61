"""Reads labels: the names of their classes, and which of them are hidden."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from dyt.data.discovery import ARROW, DataError, suffix_of
from dyt.data.example import ClassLabel, Example
from dyt.data.records import cell_text, column_name, open_arrow


def class_names(path: Path, column: str) -> list[str]:
    """Those that the `datasets` library saved in a table's metadata, or beside it."""
    metadata = open_arrow(path)[0].metadata if suffix_of(path) in ARROW else None
    try:
        info = json.loads((metadata or {}).get(b"huggingface", "{}")).get("info", {})
        if not info and (beside := path.parent / "dataset_info.json").is_file():
            info = json.loads(beside.read_bytes())
    except ValueError as error:
        raise DataError(f"the dataset's info for {path} is not valid JSON: {error}") from None
    features = {column_name(name): kind for name, kind in (info.get("features") or {}).items()}
    return list(features[column]["names"]) if "names" in features.get(column, ()) else []


def read_label(cell: Any, names: list[str], where: str) -> Any:
    if not (text := cell_text(cell, where).strip()):
        return None
    if not (names and re.fullmatch(r"-?\d+(\.0)?", text)):
        return text if isinstance(cell, (str, bytes)) else cell
    if not -1 <= (number := int(float(text))) < len(names):
        raise DataError(f"{where} has the label {number}, but only {len(names)} class names")
    return None if number == -1 else ClassLabel(number, names[number])


def without_hidden_labels(examples: list[Example]) -> list[Example]:
    """A benchmark's test file has -1 for every label. Beside other labels, -1 is a value."""
    if all(e.label is None or re.fullmatch(r"-1(\.0*)?", str(e.label)) for e in examples):
        return [e if e.label is None else dataclasses.replace(e, label=None) for e in examples]
    return examples
