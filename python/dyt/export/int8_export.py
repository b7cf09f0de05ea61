"""The work of `dyt export --int8`: calibrate, write the file, and score it in its own runtime."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dyt.common.errors import NOT_CARRIED, UserError
from dyt.common.progress import stage
from dyt.data.example import DataOptions
from dyt.edits.carried import layouts_in
from dyt.export.pooling import Pooling, pooled
from dyt.export.preparing import Preparation
from dyt.export.random_inputs import RandomInputs
from dyt.export.torch_export import quiet_exporter
from dyt.hub import opening
from dyt.hub.checkpoint import source_named
from dyt.hub.origin import Origin
from dyt.model.batches import Batch
from dyt.model.outputs import largest_change
from dyt.model.runner import Runner
from dyt.tasks.choosing import task_for
from dyt.tasks.encoding import Encoded, Processing
from dyt.tasks.quality import Reference
from dyt.tasks.verdict import Verdict, judge

_COPIES_IN_MEMORY = 5
_MOST_BATCHES = 128


class Quantised(Protocol):
    ports: dict[str, dict[str, Any]]
    leftovers: list[dict[str, Any]]

    def run(self, inputs: Any) -> list[Any]: ...


def as_arrays(made_up: RandomInputs, batches: Iterable[Batch]) -> list[dict[str, Any]]:
    """Batches that the file takes."""
    size = made_up.fixed.get("batch")
    parts = (part for batch in batches for part in _parts(made_up.fitted(batch), size))
    return list(itertools.islice(parts, _MOST_BATCHES))


def _parts(batch: dict[str, Tensor], size: int | None) -> Iterator[dict[str, Any]]:
    """The last is filled up from the start."""
    count = len(next(iter(batch.values())))
    for start in range(0, count, size or count):
        rows = torch.arange(start, start + (size or count)) % count
        yield {name: x[rows].numpy() for name, x in batch.items()}


class Int8Export:
    """Opens the data and the original first, so that a fault in them shows at once."""

    verdict: Verdict  # once the file is written

    def __init__(self, origin: Origin, made_up: RandomInputs, data: DataOptions) -> None:
        self._model, self._made_up, self._data = made_up.model, made_up, data
        if layouts_in(self._model):
            raise UserError(NOT_CARRIED)
        self._has_original = origin.has_original
        open_itself = functools.partial(opening.open_model, source_named(origin.folder))
        open_reference = origin.open_original if origin.has_original else open_itself
        task = open_reference(data, "cpu", copies=_COPIES_IN_MEMORY).task
        if "input_ids" in made_up.shapes and "length" in made_up.fixed:
            task = task.limited_to(made_up.fixed["length"])
        inputs = opening.UserData(task, data)
        self._dataset, self._doubt = inputs.dataset, origin.leakage_caveat(inputs)

    def calibration_batches(self) -> list[Batch]:
        dataset = self._dataset
        # The shortest and the longest text set the ranges of positions, and of sums over tokens.
        cases = dataset.task.stress_cases(dataset.held_out[0].examples[0])
        ordinary = [case.batch.inputs for case in cases if case.is_ordinary]
        return [*ordinary, *opening.calibration_batches(dataset, seed=0)]

    def write(
        self,
        graph: Any,
        preparation: Preparation,
        path: Path,
        opset: int | None,
        pooling: Pooling | None,
    ) -> dict[str, Any]:
        """Takes the prepared float graph, and returns the JSON that is about the int8 file."""
        quantised: Quantised
        with stage("Quantising"), quiet_exporter():
            preparation.finish(graph)
            if path.suffix == ".tflite":
                from dyt.export.litert import LiteRtFile

                quantised = LiteRtFile(graph, preparation, path)
            else:
                from dyt.export.qdq import QdqFile

                quantised = QdqFile(graph, preparation, path, opset)
        file, dataset = File(quantised, self._made_up), self._dataset
        with stage("Scoring the file"):
            held_out = list(map(self._fitted, dataset.held_out))
            error = self._error(file, pooling, held_out[0].inputs)
            found = Reference(dataset.task, held_out).compare(file)
            self.verdict = judge(
                file,
                found,
                is_builtin=dataset.is_builtin,
                doubt=self._doubt,
                fit_batch=self._fitted,
            )
        facts = {
            "scales": "calibrated",
            "leftovers": quantised.leftovers,
            "data": self._data.description,
            "compared_with": "original" if self._has_original else "float32",
            "quality": found.as_json(),
        }
        return {**quantised.ports, "error": error, "int8": facts | self.verdict.as_json()}

    def _fitted(self, batch: Encoded) -> Encoded:
        return replace(batch, inputs=self._made_up.fitted(batch.inputs))

    def _error(self, file: nn.Module, pooling: Pooling | None, batch: Batch) -> float:
        """The file's largest difference from the model, as a share of the largest output."""
        task = task_for(self._model, Processing(head=pooling.modules if pooling else None))
        ours, theirs = (
            task.read(Runner(m).run(batch), batch) for m in (file, pooled(self._model, pooling))
        )
        return largest_change(ours.values[theirs.real], theirs.values[theirs.real])


class File(nn.Module):
    """Runs a file as a model. Where its batch size is fixed, any other is made to fit."""

    def __init__(self, quantised: Quantised, made_up: RandomInputs) -> None:
        super().__init__()
        self._quantised, self._size = quantised, made_up.fixed.get("batch")

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        batch = {name: batch[name] for name in self._quantised.ports["inputs"]}
        parts = map(self._quantised.run, _parts(batch, self._size))
        joined = (torch.cat([*map(torch.tensor, arrays)]) for arrays in zip(*parts, strict=True))
        count, names = len(next(iter(batch.values()))), self._quantised.ports["outputs"]
        return {name: values[:count] for name, values in zip(names, joined, strict=True)}
