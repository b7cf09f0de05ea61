"""Chooses the columns that hold a task's text, or asks for --column."""

from __future__ import annotations

import re
from pathlib import Path

from dyt.data.csv_files import is_number
from dyt.data.discovery import DataError
from dyt.data.example import TextColumns
from dyt.data.records import Record

_ENDING = re.compile(r"[\W_]*(\d+|[ab]|pair)$")
_FIRST_OF_PAIR = ("query", "question", "premise")
_TAKES = {"one": "one text", "pair": "a pair of texts"}
_COUNTS = {"one": {1}, "pair": {2}}


def existing(names: list[str], sample: list[Record], path: Path) -> list[str]:
    present = dict.fromkeys(name for record in sample for name in record)
    for name in names:
        if name not in present:
            raise DataError(f"{path} has no column {name!r}; it has {str(list(present))[:200]}")
    return names


def choose(sample: list[Record], asked: list[str], task: TextColumns, path: Path) -> list[str]:
    """The columns in the model's order. A record that is a bare text has one, named ""."""
    takes = f"{task.reader} takes {_TAKES.get(task.count, 'one text or a pair')}"
    names = asked or _candidates(sample)
    if not asked and all(record.keys() == {""} for record in sample):
        names, problem = [""], f"{path} is plain text; pass a table with a column for each"
    elif asked:
        problem = f"--column names {len(asked)}"
    else:
        problem = f"{path} has text in {str(names)[:200] if names else 'no column'}"
        problem += "; name the columns to read with --column"
        names = _unambiguous(names, task.count)
    if len(names) not in _COUNTS.get(task.count, {1, 2}):
        raise DataError(f"{takes}, but {problem}")
    return names


def _candidates(sample: list[Record]) -> list[str]:
    """The columns of strings. Beside sentences, single words are ids, URLs or classes."""
    has_sentences: dict[str, bool] = {}
    for record in sample:
        for name, cell in record.items():
            text = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
            if isinstance(text, str) and any(map(str.isalpha, text)) and not is_number(text):
                is_word = text.isascii() and len(text.split()) == 1
                has_sentences[name] = has_sentences.get(name, False) or not is_word
    in_order = dict.fromkeys(name for record in sample for name in record if name in has_sentences)
    return [name for name in in_order if has_sentences[name]] or list(in_order)


def _unambiguous(names: list[str], count: str) -> list[str]:
    by_stem: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        by_stem.setdefault(_ENDING.sub("", name), []).append(name)
    readings = [group for group in by_stem.values() if len(group) > 1 and count != "one"]
    if by_stem.get("text") == ["text"] and count in ("one", "each"):
        readings.append(["text"])
    if len(readings) == 1:
        return readings[0]
    if count == "pair" or len(names) == 1:
        return sorted(names, key=lambda name: name not in _FIRST_OF_PAIR)
    return []
