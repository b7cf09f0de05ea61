"""Takes local paths out of a model's folder, which people publish."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

REMOVED = "[path removed]"
# Libraries and training scripts note in a config where they found things, and each save keeps it.
_NAMES_A_PATH = re.compile(r"(^|_)(path|file|dir|folder)s?$")
_URL = re.compile(r"\b(?!file:)[a-z][a-z\d+]{1,15}://[^/\s]\S*", re.IGNORECASE)
_PATH = re.compile(
    r"""(?<![\w/\\.<*)\]}])(
        /+[^/\s<>|*]+(/|\.\w|\ [^/]*\w/)       # absolute
        | (~\w*|\.\.?|\$\w+|\$\{\w+\})[/\\]\S  # from the home or working folder, or a variable
        | [A-Za-z]:[\\/] | \\\\[\w.?$-]+\\     # on Windows
        | file://
    )""",
    re.VERBOSE,
)
# What a model reads or writes may look like a path, as AudioSet's label "/m/09x0r" does.
_HOLDS_CONTENT = re.compile(r"label|token(?!ize)|vocab|prompt|template")
_IS_CONTENT = re.compile(r"(label|token|prompt|template|prefix)$")


def remove_paths(folder: Path) -> None:
    for file in folder.rglob("*.json"):
        is_config = "config" in file.stem
        if not is_config and (file.stem == "tokenizer" or _HOLDS_CONTENT.search(file.stem)):
            continue
        settings = json.loads(file.read_bytes())
        if (public := _without_paths(settings, is_config)) != settings:
            file.write_text(json.dumps(public, indent=2) + "\n", "utf-8")


def _without_paths(value: Any, is_config: bool) -> Any:
    """A config loses the settings that are paths. Other files need all of their keys."""
    if isinstance(value, str):
        start = _path_start(value)  # A path may have spaces in it, so its end is unknown.
        return value if start is None else value[:start] + REMOVED
    if isinstance(value, list):
        return [_without_paths(item, is_config) for item in value]
    if not isinstance(value, dict):
        return value
    public = {}
    for key, item in value.items():
        if _is_content(key, item):
            public[key] = item
        elif _path_start(key) is None and not (is_config and _is_path(key, item)):
            public[key] = _without_paths(item, is_config)
    return public


def _path_start(text: str) -> int | None:
    path = _PATH.search(_URL.sub(lambda url: " " * len(url[0]), text))
    return path.start() if path else None


def _is_content(key: str, value: Any) -> bool:
    pattern = _IS_CONTENT if isinstance(value, str) else _HOLDS_CONTENT
    return bool(pattern.search(key)) and not _NAMES_A_PATH.search(key) and _path_start(key) is None


def _is_path(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_path(key, item) for item in value)
    if isinstance(value, dict):  # data_files = {"train": "notes.csv"}
        return bool(_NAMES_A_PATH.search(key))
    if not isinstance(value, str) or _URL.fullmatch(value):
        return False
    return bool(_NAMES_A_PATH.search(key)) or _path_start(value) == 0
