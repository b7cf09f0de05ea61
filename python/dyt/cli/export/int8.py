"""The work of `dyt export --int8`: find the scales, write the file, and score it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dyt.analysis.batches import Batch, run
from dyt.cli import inputs, int8_scales, origin, reading
from dyt.cli.errors import CommandError
from dyt.cli.export.inputs import RandomInputs
from dyt.cli.export.pooling import Pooling, pooled
from dyt.cli.progress import stage
from dyt.cli.quiet import quiet_exporter
from dyt.integer.simulation import Simulation
from dyt.onnx.leftovers import leftovers
from dyt.onnx.quantised import Quantised
from dyt.onnx.writing import write_quantised
from dyt.surgery.carried import layouts_in
from dyt.tasks.choosing import task_for
from dyt.tasks.dataset import Dataset
from dyt.tasks.encoding import Encoded, Processing
from dyt.tasks.quality import Reference
from dyt.tasks.verdict import Verdict, judge

_COPIES_IN_MEMORY = 5
# Rounding sends the file and the simulation apart by about as much as either is from float32.
_SLACK, _FLOOR = 3, 0.02
_NOT_SCORED = "the file was checked only on random inputs"


class Int8Export:
    """Opens the data and the original first, so that a fault in them shows at once."""

    def __init__(
        self, folder: Path, made_up: RandomInputs, data: inputs.DataOptions, original: str | None
    ) -> None:
        self._model, self._made_up, self._data = made_up.model, made_up, data
        if layouts_in(self._model):
            raise CommandError(int8_scales.NOT_CARRIED)
        self._scales = int8_scales.load(folder / int8_scales.FILE, self._model)
        record = origin.read_record(str(folder))
        self.has_original = bool(original or record.get("revision"))
        self.verdict = Verdict("undecided", _NOT_SCORED, task_for(self._model).wanted_data)
        self._dataset: Dataset | None = None
        if data.path is None and self._scales and "input_ids" not in made_up.shapes:
            return  # Only text is built in, so there is nothing to score on.
        name, revision = str(folder), None
        if self.has_original:
            source = origin.find_original(name, record, original)
            name, revision = source.name, source.revision
        subject = inputs.open_model(name, data, "cpu", copies=_COPIES_IN_MEMORY, revision=revision)
        if self.has_original:
            origin.check_original(str(folder), record, subject)
        task, found = subject.task, inputs.read_for(subject.task, data, "train")
        if "input_ids" in made_up.shapes and "length" in made_up.fixed:
            task = task.limited_to(made_up.fixed["length"])
        self._dataset = Dataset(task, found.examples if found else None)
        self._doubt = origin.doubt_about(
            record, reading.fingerprint(found.digests() if found else [])
        )

    def write(self, path: Path, limits: list[Any], pooling: Pooling | None) -> dict[str, Any]:
        """Returns the part of the command's JSON that is about the int8 file."""
        with stage("Choosing the scales"), quiet_exporter():
            simulation = Simulation(self._model, self._made_up.freed().make())
            calibrated = not (self._scales and simulation.fits(self._scales))
            if calibrated:
                simulation.calibrate(self._calibration_batches(), self._scales)
        with stage("Exporting in int8"), quiet_exporter():
            file, graph = write_int8(simulation, self._made_up, pooling, path, limits)
        dataset, quality = self._dataset, None
        with stage("Scoring the file"):
            held_out = list(map(self._fitted, dataset.held_out)) if dataset else []
            example = held_out[0].inputs if held_out else self._made_up.make()
            error = self._checked_error(file, simulation, pooling, example)
            if dataset:
                found = Reference(dataset.task, held_out).compare(file)
                self.verdict = judge(
                    file,
                    found,
                    is_builtin=dataset.is_builtin,
                    doubt=self._doubt,
                    fit_batch=self._fitted,
                )
                quality = found.as_json()
        facts = {
            "scales": "calibrated" if calibrated else "trained",
            "leftovers": leftovers(graph),
            "data": quality and self._data.description,
            "compared_with": quality and ("original" if self.has_original else "float32"),
            "quality": quality,
        }
        return {"error": error, "int8": facts | self.verdict.as_json()}

    def _fitted(self, batch: Encoded) -> Encoded:
        return replace(batch, inputs=self._made_up.fitted(batch.inputs))

    def _calibration_batches(self) -> list[dict[str, Tensor]]:
        if self._dataset is None:
            raise CommandError(f"{int8_scales.FILE} does not cover this export; pass --data")
        batches = inputs.calibration_batches(self._dataset, seed=0)
        return list(map(self._made_up.freed().fitted, batches))

    def _checked_error(
        self, file: nn.Module, simulation: Simulation, pooling: Pooling | None, batch: Batch
    ) -> float:
        """The file's largest difference from the model, as a share of the largest output."""
        task = task_for(self._model, Processing(head=pooling.modules if pooling else None))
        models = (file, pooled(simulation, pooling), pooled(self._model, pooling))
        outputs = [task.read(run(each, batch), batch) for each in models]
        found, simulated, exact = (output.values[outputs[-1].real] for output in outputs)
        allowed = _SLACK * (simulated - exact).norm() + _FLOOR * exact.norm()
        if not (found - simulated).norm() <= allowed:
            raise CommandError(
                "ONNX Runtime does not compute what the int8 model should, so no file was written"
            )
        return float((found - exact).abs().max() / exact.abs().max().clamp(min=1e-30))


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
