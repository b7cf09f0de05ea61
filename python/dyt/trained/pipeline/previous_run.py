"""The converted folder from which a run goes on."""

from __future__ import annotations

from typing import Any

from dyt.common.errors import UserError
from dyt.hub import origin
from dyt.hub.loaded_model import LoadedModel, is_converted, load_converted
from dyt.hub.source import Source, fingerprint
from dyt.trained.pipeline.request import Request

# What a record keeps of each run before its own.
_OF_A_RUN = ("task", "data", "data_fingerprint", "minutes", "steps", "seed", "versions", "history")


class PreviousRun:
    def __init__(self, request: Request) -> None:
        if request.keep or request.method != "auto":
            raise UserError(
                f"{request.model} is converted already, so --keep and --method cannot change it; "
                "convert its original"
            )
        self._folder = request.model
        self.record = origin.read_record(request.model)
        self.source = origin.find_original(request.model, self.record, request.original)

    @property
    def runs(self) -> list[dict[str, Any]]:
        """A model that was converted in Python has none."""
        last = {key: self.record.get(key) for key in _OF_A_RUN}
        return [*self.record.get("earlier", []), last] if self.record else []

    @property
    def steps(self) -> int:
        return sum(run["steps"] or 0 for run in self.runs)

    def load(self, original: LoadedModel) -> Any:
        origin.check_original(self._folder, self.record, original)
        model = load_converted(self._folder, original.model.device)
        if type(model) is not type(original.model):
            raise UserError(
                f"{self._folder} holds a {type(model).__name__}, and its original a "
                f"{type(original.model).__name__}; pass the right model with --original"
            )
        return model

    def fingerprint(self, original: LoadedModel) -> str:
        return fingerprint(self.load(original))


def find_start(request: Request) -> tuple[Source, PreviousRun | None]:
    """The model with its norms, and the converted one if that is what the request names."""
    if is_converted(request.model):
        earlier = PreviousRun(request)
        return earlier.source, earlier
    if request.original is not None:
        raise UserError(
            f"--original is for going on from a converted folder, and {request.model} is not one"
        )
    return Source(request.model), None
