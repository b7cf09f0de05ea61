"""A study's result file: JSON Lines, with a header and then one line for each run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from dyt.common.files import write_text
from dyt.data.discovery import DataError
from dyt.data.records import open_text

VERSION = 1
FOLDER = Path(__file__).resolve().with_name("results")

Record = dict[str, Any]


def read(path: Path) -> tuple[Record, list[Record]]:
    with open_text(path) as text:
        lines = text.readlines()
    try:
        header, *runs = (dict(json.loads(line)) for line in lines if line.strip())
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} is damaged ({error}); move it away to start again") from None
    if header.get("version") != VERSION:
        raise DataError(f"{path} has version {header.get('version')}, and this reads {VERSION}")
    return header, runs


def write(path: Path, header: Record, runs: list[Record]) -> None:
    records = [{"version": VERSION, **header}, *runs]
    write_text(path, "".join(json.dumps(r, separators=(",", ":")) + "\n" for r in records))


def key(run: Record) -> tuple[str, float, int]:
    return run["arm"], run["rate_factor"], run["seed"]


def same_start(old: dict[str, list[float]], new: dict[str, list[float]]) -> bool:
    """Measured values may differ in their last digit from one processor to another."""
    return old.keys() == new.keys() and all(
        np.allclose(old[name], new[name], rtol=0.02) for name in old
    )
