"""The work of `dyt export --int8`: find the scales, write the file, and score it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dyt.cli import inputs, int8_scales, origin
from dyt.cli.errors import CommandError
from dyt.cli.export.inputs import RandomInputs
from dyt.cli.export.pooling import pooled
from dyt.cli.progress import stage
from dyt.cli.quiet import quiet_exporter
from dyt.data.datasets import Dataset
from dyt.integer.simulation import Simulation
from dyt.onnx.leftovers import leftovers
from dyt.onnx.quantised import Quantised
from dyt.onnx.writing import write_quantised
from dyt.post_training.quality import compare, output_of, verdict
from dyt.surgery.carried import layouts_in

_COPIES_IN_MEMORY = 5
# Rounding sends the file and the simulation apart by about as much as either is from float32.
_SLACK, _FLOOR = 3, 0.02


@dataclass(frozen=True)
class Request:
    folder: Path
    data: Path | None = None
    column: str | None = None
    encoding: str | None = None
    original: str | None = None


class Int8Export:
    """Opens the data and the original first, so that a fault in them shows at once."""

    def __init__(self, request: Request, model: nn.Module, made_up: RandomInputs) -> None:
        if layouts_in(model):
            raise CommandError(int8_scales.NOT_CARRIED)
        self._model, self._made_up = model, made_up
        self._scales = int8_scales.load(request.folder / int8_scales.FILE, model)
        folder = str(request.folder)
        record = origin.read_record(folder)
        self._has_original = bool(request.original or record.get("revision"))
        self._dataset: Dataset | None = None
        if request.data is None and self._scales and "input_ids" not in made_up.shapes:
            return  # Only text is built in, so there is nothing to score on.
        name, revision = folder, None
        if self._has_original:
            source = origin.find_original(folder, record, request.original)
            name, revision = source.name, source.revision
        subject = inputs.open_model(
            name, request.data, "cpu", copies=_COPIES_IN_MEMORY, revision=revision
        )
        if self._has_original:
            origin.check_original(folder, record, subject)
        options = {"column": request.column, "encoding": request.encoding}
        found = inputs.read_for(subject, request.data, "train", **options)
        self._subject, self._dataset = subject, inputs.dataset_of(subject, found)
        self._data = inputs.describe_data(request.data)

    def write(self, path: Path, limits: list[Any], pooling: nn.Module | None) -> dict[str, Any]:
        """Returns the part of the command's JSON that is about int8."""
        with stage("Choosing the scales"), quiet_exporter():
            simulation = Simulation(self._model, self._made_up.freed().make())
            calibrated = not (self._scales and simulation.fits(self._scales))
            if calibrated:
                simulation.calibrate(self._calibration_batches(), self._scales)
        with stage("Exporting in int8"), quiet_exporter():
            file, graph = write_int8(simulation, self._made_up, pooling, path, limits)
        quality = None
        if self._dataset:
            with stage("Scoring the file"):
                quality = self._score(file, simulation, pooling)
        return {
            "scales": "calibrated" if calibrated else "trained",
            "leftovers": leftovers(graph),
            "data": quality and self._data,
            "compared_with": quality and ("original" if self._has_original else "float32"),
            "quality": quality,
            "verdict": quality and verdict(quality),
        }

    def _calibration_batches(self) -> list[dict[str, Tensor]]:
        if self._dataset is None:
            raise CommandError(f"{int8_scales.FILE} does not cover this export; pass --data")
        batches = inputs.calibration_batches(self._subject, self._dataset, seed=0)
        return list(map(self._made_up.freed().fitted, batches))

    def _score(self, file: nn.Module, simulation: Simulation, pooling: Any) -> dict[str, Any]:
        assert self._dataset is not None
        batches = [(self._made_up.fitted(b.inputs), b.labels) for b in self._dataset.held_out()]
        _require_alike(
            file, pooled(simulation, pooling), pooled(self._model, pooling), batches[0][0]
        )
        quality = compare(file, pooled(self._subject.model, pooling), batches)
        del quality["worst_examples"]
        return quality


def write_int8(
    simulation: Simulation, made_up: RandomInputs, pooling: Any, path: Path, limits: list[Any]
) -> tuple[nn.Module, Any]:
    """Returns the file as a module, and its graph."""
    quantised = Quantised(simulation)
    session, graph = write_quantised(
        pooled(quantised, pooling), made_up.make(), path, made_up.free_axes, limits, quantised.opset
    )
    return File(session), graph


class File(nn.Module):
    """Runs a session as a model. Where the file's batch size is fixed, any other is made to fit."""

    def __init__(self, session: Any) -> None:
        super().__init__()
        self.session = session

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        ports, names = self.session.get_inputs(), [p.name for p in self.session.get_outputs()]
        count = len(batch[ports[0].name])
        size = ports[0].shape[0] if isinstance(ports[0].shape[0], int) else count
        parts = []
        for start in range(0, count, size):
            rows = torch.arange(start, start + size) % count
            parts.append(
                self.session.run(None, {p.name: batch[p.name][rows].numpy() for p in ports})
            )
        joined = (
            torch.cat([*map(torch.from_numpy, arrays)]) for arrays in zip(*parts, strict=True)
        )
        return {name: values[:count] for name, values in zip(names, joined, strict=True)}


def _require_alike(file: nn.Module, simulation: nn.Module, model: nn.Module, batch: Any) -> None:
    outputs = [output_of(each, batch) for each in (file, simulation, model)]
    found, simulated, exact = (output.values[outputs[-1].real] for output in outputs)
    allowed = _SLACK * (simulated - exact).norm() + _FLOOR * exact.norm()
    if not (found - simulated).norm() <= allowed:
        raise CommandError(
            "ONNX Runtime does not compute what the int8 model should, so no file was written"
        )
