"""The work of `dyt convert`, from a model's name to the finished folder."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dyt
from dyt.analysis.batches import run, sent_to
from dyt.analysis.norms import find_norms
from dyt.analysis.outputs import read_output
from dyt.analysis.selection import select
from dyt.cli.convert.carrying import (
    carrier_batches,
    load_fitted,
    save_fitted,
    sharing_weights,
    with_own_weights,
)
from dyt.cli.convert.checkpoints import Checkpoints, load_tensors, polite_stop, save_tensors
from dyt.cli.convert.language import (
    Continuation,
    Stress,
    continuations,
    look_for_runaways,
    with_stress,
)
from dyt.cli.convert.privacy import remove_paths
from dyt.cli.errors import CommandError
from dyt.cli.inputs import describe_data, open_inputs
from dyt.cli.progress import say, stage
from dyt.cli.workspace import SAMPLES, Workspace
from dyt.common.files import write_json
from dyt.data.datasets import Labelled, RunningText
from dyt.data.sampling import sample_text
from dyt.hub.record import replace_norms
from dyt.post_training.calibration import Method, carrier_obstacle, norms_to_replace
from dyt.post_training.distillation import Distiller, Step
from dyt.post_training.precision import running_in
from dyt.post_training.quality import best, compare, verdict
from dyt.post_training.timing import time_both
from dyt.report import figures
from dyt.surgery.carried import layouts_in
from dyt.surgery.replacement import make_dyt

FORMAT_VERSION = 2
_CALIBRATION_BATCHES = 8
_CALIBRATION_CLIPS = 32
_PICTURE_BATCHES = 4
# Distillation picks its best step on these, so that the held-out examples stay unseen by it.
_VALIDATION_BATCHES, _VALIDATION_SEED = 4, 2**32
_SAMPLING_SHARE = 0.15
# The original, the student, its best weights, gradients, Adam's two moments, and 16-bit copies.
_COPIES_TO_DISTIL, _COPIES_TO_FIT = 7.5, 3
# Two checkpoints of four copies each, while one replaces the other.
_COPIES_ON_DISK = 8


class Conversion:
    def __init__(
        self,
        workspace: Workspace,
        model: str,
        *,
        minutes: float,
        data: Path | None = None,
        column: str | None = None,
        device: str | None = None,
        keep: Sequence[str] = (),
        method: Method = "auto",
        dtype: str = "float32",
    ) -> None:
        copies = _COPIES_TO_DISTIL if minutes else _COPIES_TO_FIT
        self.subject, self.dataset, files = open_inputs(model, data, column, device, copies=copies)
        self.original = self.subject.model
        self.held_out = self.dataset.held_out()
        count = _CALIBRATION_CLIPS if self.subject.modality == "audio" else _CALIBRATION_BATCHES
        self._batches = list(itertools.islice(self.dataset.stream(seed=0), count))
        self._norms = norms_to_replace(self.original, self._batches[0], keep)
        self._workspace, self._minutes, self._keep = workspace, minutes, keep
        self._method, self._dtype = method, getattr(torch, dtype)
        self._may_carry = method != "curve" and self._carrier_applies()
        self._data = describe_data(data)
        self.quality: dict[str, Any] = {}
        self.worst_examples: list[tuple[float | None, str]] = []  # The user's: never saved.
        self.continuations: list[Continuation] = []

        size = sum(parameter.nbytes for parameter in self.original.parameters())
        workspace.require_space(size * ((_COPIES_ON_DISK if minutes else 1) + 2 * self._may_carry))
        weights = self.subject.fingerprint
        settings = {"dyt": dyt.__version__, "weights": weights, "data": [files, column]}
        settings |= {"method": method, "dtype": dtype}
        workspace.claim({**settings, "minutes": minutes, "keep": list(keep)})

    def _carrier_applies(self) -> bool:
        obstacle = carrier_obstacle(self.original, self._batches[0], self._norms, self._method)
        if obstacle and self._method == "carrier":
            raise CommandError(obstacle)
        return obstacle is None

    def run(self) -> dict[str, Any]:
        """Makes the output folder from the best model seen, and returns its conversion.json."""
        say(f"{self.subject.title}: {len(self._norms)} norms to replace, on {self.original.device}")
        self.evaluate("plain_swap", self._plain_swap())
        student = self._calibrated()
        self.evaluate("calibrated", student)
        position = Step()
        if self._minutes:
            position = self._distil(with_own_weights(student))
            self.evaluate("distilled", student)

        worst = {name: quality.pop("worst_examples") for name, quality in self.quality.items()}
        saved = best(self.quality)
        self.worst_examples = worst[saved]
        if self.quality[saved] != list(self.quality.values())[-1]:
            del student  # Making the better one again takes less memory than keeping it.
            student = self._calibrated() if saved == "calibrated" else self._plain_swap()

        stress = None
        if self.subject.predicts_next_token:
            with running_in(student, self._dtype):
                stress = look_for_runaways(student, self.subject)
                self.continuations = continuations(student, self.subject)

        with stage("Timing, drawing and saving"):
            record = self._record(student, saved, position, stress)
            self._save(student, record)
        self._workspace.publish()
        return record

    def evaluate(self, name: str, model: nn.Module) -> None:
        with stage(f"Measuring ({name.replace('_', ' ')})") as update:

            def batches() -> Iterator[Labelled]:
                for count, batch in enumerate(self.held_out, 1):
                    yield batch
                    update(count / len(self.held_out))

            with running_in(model, self._dtype):
                self.quality[name] = self.compare(model, batches())

    def compare(self, model: nn.Module, batches: Iterable[Labelled]) -> dict[str, Any]:
        modules = self.subject.sentence_modules
        return compare(
            model,
            self.original,
            ((batch.inputs, batch.labels) for batch in batches),
            embed=modules if modules and modules.after else None,
            next_token=self.subject.predicts_next_token,
        )

    def after_step(self, student: nn.Module, step: Step) -> None:
        """For studies that follow a run. The time that it takes is not counted."""

    def _plain_swap(self) -> nn.Module:
        """The paper's layer with no fitting: alpha 0.5, and the norm's weight and bias."""
        model = sharing_weights(self.original)
        replace_norms(model, {norm.name: make_dyt(norm, alpha=0.5) for norm in self._norms})
        return model

    def _calibrated(self) -> nn.Module:
        if fitted := load_fitted(self._workspace, self.original):
            return fitted
        batches = self._batches
        if self._may_carry:
            batches = carrier_batches(self._workspace, self.subject, self.dataset)
        with stage("Fitting each DyT") as update:
            model = dyt.calibrate(
                sharing_weights(self.original),
                batches,
                method=self._method if self._may_carry else "curve",
                dtype=self._dtype,
                keep=self._keep,
                progress=lambda n, of: update(n / of),
            )
        if layouts_in(model):
            save_fitted(self._workspace, model)
        return model

    def _distil(self, student: nn.Module) -> Step:
        minutes = self._minutes
        if isinstance(self.dataset, RunningText) and self.dataset.wants_samples:
            self._sample(self.dataset, 60 * minutes * _SAMPLING_SHARE)
            minutes *= 1 - _SAMPLING_SHARE

        example, modules = self._batches[0], self.subject.sentence_modules
        pooling = modules.pooling if modules else "mean"
        checks = list(itertools.islice(self.dataset.stream(_VALIDATION_SEED), _VALIDATION_BATCHES))
        with Distiller(
            student, self.original, example, validation=checks, minutes=minutes, pooling=pooling
        ) as work:
            checkpoints = Checkpoints(self._workspace, work)
            start = work.position
            if start.steps:
                say(f"Resuming after {start.steps} steps, {start.seconds:.0f} seconds into the run")
            with polite_stop() as stop, stage("Distilling", start.done) as update:
                for step in work.run(self.dataset.stream(seed=start.steps + 1)):
                    if stop.is_set():
                        checkpoints.save()
                        raise KeyboardInterrupt("interrupted; the same command resumes the run")
                    checkpoints.save_if_due()
                    update(step.done, f"step {step.steps}, loss {step.loss:.3f}")
                    self.after_step(student, step)
                checkpoints.save()
            return work.position

    def _sample(self, dataset: RunningText, seconds: float) -> None:
        saved, _ = load_tensors(self._workspace, SAMPLES)
        if "ids" not in saved:
            with stage("Sampling text from the model") as update:
                saved["ids"] = sample_text(
                    self.original,
                    self.subject.preprocessor,
                    seconds=seconds,
                    length=dataset.length,
                    progress=lambda elapsed: update(elapsed / seconds),
                )
            save_tensors(self._workspace, SAMPLES, saved)
        dataset.samples = torch.cat([rows for _, rows in sorted(saved.items())])

    def _record(
        self, student: nn.Module, saved: str, position: Step, stress: Stress | None
    ) -> dict[str, Any]:
        layers = {n: m for n, m in student.named_modules() if isinstance(m, dyt.DyT)}
        norms = find_norms(self.original, sent_to(self.original, self._batches[0]))
        asked = select("keep", self._keep, norms, self.original)
        return {
            "version": FORMAT_VERSION,
            **self.subject.origin,
            "data": self._data,
            "device": str(self.original.device),
            "method": "carrier" if layouts_in(student) else "curve",
            "dtype": str(self._dtype).removeprefix("torch."),
            "added_bytes": _size(student) - _size(self.original),
            "minutes": self._minutes,
            "steps": position.steps,
            "replaced": {name: {"alpha": layer.alpha.item()} for name, layer in layers.items()},
            "kept": {
                norm.name: "you asked to keep it" if norm in asked else norm.skip_reason
                for norm in norms
                if layers.keys().isdisjoint(norm.names)
            },
            "quality": self.quality,
            "saved": saved,
            "stress": stress,
            "verdict": with_stress(verdict(self.quality[saved]), stress),
            "timing": time_both(self.original, student, self._batches[0]),
        }

    def _save(self, student: Any, record: dict[str, Any]) -> None:
        folder = self._workspace.result
        curves = dyt.probe(self.original, self._batches[:_PICTURE_BATCHES])
        picture = figures.png(figures.overview_figure(curves, self.subject.title))
        (folder / "s-curves.png").write_bytes(picture)
        write_json(folder / "conversion.json", record)
        student.save_pretrained(folder)
        self.subject.save_processing(folder)
        remove_paths(folder)
        self._check_reload(student, folder)

    @torch.no_grad()
    def _check_reload(self, student: nn.Module, folder: Path) -> None:
        batch = self.held_out[0].inputs
        loaded = dyt.from_pretrained(folder).to(self.original.device)
        ours, theirs = (read_output(run(m, batch), m, batch).values for m in (student, loaded))
        tolerance = 1e-3 * float(ours.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(ours, theirs, atol=tolerance, equal_nan=True):
            raise CommandError("the saved model does not load as it was saved, so none was written")


def _size(model: nn.Module) -> int:
    """Bytes in a checkpoint, which holds a tied weight once."""
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))
