"""Finds the model that a converted folder was made from, and checks that it is the same one."""

from __future__ import annotations

import json
from typing import Any

from dyt.common.errors import UserError
from dyt.hub.loaded_model import LoadedModel, is_converted
from dyt.hub.source import Source
from dyt.tasks.verdict import Verdict

RECORD = "conversion.json"
VERSION = 2


def read_record(folder: str) -> dict[str, Any]:
    """Its conversion.json, of any version. A model that was converted in Python has none."""
    if not is_converted(folder):
        raise UserError(f"{folder} is not a converted model; make one with dyt convert")
    file = Source(folder).file(RECORD)
    try:
        record = dict(json.loads(file.read_bytes())) if file else {}
        is_newer = record.get("version", 1) > VERSION
    except (ValueError, TypeError):
        raise UserError(f"{file} is damaged; delete it, and pass --original") from None
    if is_newer:
        raise UserError(f"{file} is from a newer release of dyt; upgrade it")
    return record


def find_original(folder: str, record: dict[str, Any], given: str | None) -> Source:
    """Version 1 has no revision, and its "model" may be a path on another machine."""
    if given is None and not record.get("revision"):
        raise UserError(
            f"{folder} names no original on the Hub; pass the model that it was converted from "
            "with --original"
        )
    name = given or record["model"]
    source = Source(name, record.get("revision") if name == record.get("model") else None)
    if is_converted(source.name, source.revision):
        raise UserError(f"{name} is converted itself; --original is the model with its norms")
    return source


def check_original(folder: str, record: dict[str, Any], original: LoadedModel) -> None:
    if record.get("weights", original.fingerprint) != original.fingerprint:
        raise UserError(
            f"{folder} was converted from other weights than those of this original; pass the "
            "right model with --original"
        )


def stored_verdict(record: dict[str, Any]) -> Verdict | None:
    """Releases that name no task could praise a broken model, so only their "poor" stands."""
    name = record.get("verdict")
    if name == "poor" or (record.get("task") and name in ("close", "fair", "undecided")):
        reason = record.get("reason", "the model was too far from its original")
        return Verdict(name, f"when the folder was converted, {reason}")
    return None


def was_fitted_on(record: dict[str, Any], data_fingerprint: str | None) -> bool:
    return bool(_runs_on(record, data_fingerprint))


def leakage_caveat(record: dict[str, Any], data_fingerprint: str | None) -> str | None:
    """Why this data's held-out examples may not be new to the folder's model, if they may not."""
    # Runs that name no task are of a release that held out other examples, and fewer.
    if any(run.get("task") is None for run in _runs_on(record, data_fingerprint)):
        return "an earlier release of dyt fitted the model on some of these examples"
    return None


def _runs_on(record: dict[str, Any], data_fingerprint: str | None) -> list[dict[str, Any]]:
    runs = [*record.get("earlier", []), record] if data_fingerprint else []
    return [run for run in runs if run.get("data_fingerprint") == data_fingerprint]
