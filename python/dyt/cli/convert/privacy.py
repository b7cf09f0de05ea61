"""Takes local paths out of a model's folder, which people publish."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

# Libraries and training scripts note in a config where they found things, and each save keeps it.
_NAMES_A_PATH = re.compile(r"(^|_)(path|file|dir|folder)s?$")
_IS_A_PATH = re.compile(r"(/|~/|\.\.?/)[^/\s][^/]*/|[A-Za-z]:[\\/]|\\\\\w|file://")
# A label or a token may look like a path, as AudioSet's "/m/09x0r" does.
_IS_CONTENT = re.compile(r"label|token(?!izer)|vocab(?!_file)|prompt|template")


def remove_paths(folder: Path) -> None:
    for file in folder.rglob("*config*.json"):
        settings = json.loads(file.read_bytes())
        if (public := _without_paths(settings)) != settings:
            file.write_text(json.dumps(public, indent=2) + "\n", "utf-8")


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if _is_content(key) else _without_paths(item)
        for key, item in value.items()
        if _is_content(key) or not _holds_path(key, item)
    }


def _is_content(key: str) -> bool:
    return bool(_IS_CONTENT.search(key)) and not _NAMES_A_PATH.search(key)


def _holds_path(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_holds_path(key, item) for item in value)
    if isinstance(value, dict):  # data_files = {"train": "notes.csv"}
        return bool(_NAMES_A_PATH.search(key))
    return isinstance(value, str) and bool(_NAMES_A_PATH.search(key) or _IS_A_PATH.match(value))
