"""int8.json: the scales with which `dyt convert --int8` trained a folder's weights."""

from __future__ import annotations

import json
from pathlib import Path

from torch import nn

from dyt.cli.errors import CommandError
from dyt.cli.source import fingerprint
from dyt.common.files import write_json
from dyt.integer.scales import Scales

FILE = "int8.json"
VERSION = 1
NOT_CARRIED = (
    "the method carrier stores each token's scale in bits that int8 does not have; "
    "convert the original with --int8, which takes the method curve"
)


def save(folder: Path, model: nn.Module, scales: Scales) -> None:
    record = {"version": VERSION, "weights": fingerprint(model), **scales.as_json()}
    write_json(folder / FILE, record)


def load(file: Path | None, model: nn.Module) -> Scales | None:
    """None if there is no such file, or the weights have changed since."""
    if file is None or not file.exists():
        return None
    try:
        record = json.loads(file.read_bytes())
        if record["version"] > VERSION:
            raise CommandError(f"{file} is from a newer release of dyt; upgrade it")
        return Scales.from_json(record) if record["weights"] == fingerprint(model) else None
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError):
        raise CommandError(f"{file} is damaged; restore it, or delete it and pass --data") from None
