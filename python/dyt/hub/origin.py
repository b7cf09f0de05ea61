"""What a converted folder's conversion.json says: of its original, its runs and its verdict."""

from __future__ import annotations

import json
from typing import Any

from dyt.common.errors import UserError
from dyt.data.example import DataOptions
from dyt.hub.checkpoint import source_named
from dyt.hub.loaded_model import LoadedModel, is_converted
from dyt.hub.opening import UserData, open_model
from dyt.tasks.verdict import Verdict

RECORD = "conversion.json"
VERSION = 2
# What a record keeps of each run before its own.
_OF_A_RUN = ("task", "data", "data_fingerprint", "minutes", "steps", "seed", "versions", "history")


class Origin:
    """Reads any version. A model that was converted in Python has an empty `record`."""

    def __init__(self, folder: str, original: str | None = None) -> None:
        """`original` is the model that the user says it was converted from."""
        self.folder, self._original, source = folder, original, source_named(folder)
        if not is_converted(source):
            raise UserError(f"{folder} is not a converted model; make one with dyt convert")
        file = source.fetch(RECORD)
        try:
            self.record: dict[str, Any] = dict(json.loads(file.read_bytes())) if file else {}
            is_newer = self.record.get("version", 1) > VERSION
        except (ValueError, TypeError):
            raise UserError(f"{file} is damaged; delete it, and pass --original") from None
        if is_newer:
            raise UserError(f"{file} is from a newer release of dyt; upgrade it")
        # Version 1 has no revision, and its "model" may be a path on another machine.
        self.has_original = original is not None or bool(self.record.get("revision"))

    def open_original(self, data: DataOptions, device: str | None, *, copies: float) -> LoadedModel:
        """Also checks that it has the weights that the folder was converted from."""
        if not self.has_original:
            raise UserError(
                f"{self.folder} names no original on the Hub; pass the model that it was converted "
                "from with --original"
            )
        record = self.record
        name = self._original or record["model"]
        source = source_named(name, record.get("revision") if name == record.get("model") else None)
        if is_converted(source):
            raise UserError(f"{name} is converted itself; --original is the model with its norms")
        original = open_model(source, data, device, copies=copies)
        if record.get("weights", original.fingerprint) != original.fingerprint:
            raise UserError(
                f"{self.folder} was converted from other weights than those of this original; pass "
                "the right model with --original"
            )
        return original

    @property
    def runs(self) -> list[dict[str, Any]]:
        last = {key: self.record.get(key) for key in _OF_A_RUN}
        return [*self.record.get("earlier", []), last] if self.record else []

    @property
    def steps(self) -> int:
        return sum(run["steps"] or 0 for run in self.runs)

    @property
    def verdict(self) -> Verdict | None:
        """Releases that name no task could praise a broken model, so only their "poor" stands."""
        name = self.record.get("verdict")
        if name == "poor" or (self.record.get("task") and name in ("close", "fair", "undecided")):
            reason = self.record.get("reason", "the model was too far from its original")
            return Verdict(name, f"when the folder was converted, {reason}")
        return None

    def runs_on(self, inputs: UserData) -> list[dict[str, Any]]:
        """Those that fitted the model on this data."""
        runs = self.runs if inputs.fingerprint else []
        return [run for run in runs if run.get("data_fingerprint") == inputs.fingerprint]

    def leakage_caveat(self, inputs: UserData) -> str | None:
        """Why this data's held-out examples may not be new to the model, if they may not."""
        # Runs that name no task are of a release that held out other examples, and fewer.
        if any(run.get("task") is None for run in self.runs_on(inputs)):
            return "an earlier release of dyt fitted the model on some of these examples"
        return None
