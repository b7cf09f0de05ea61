"""The work of `dyt convert`, from a model's name to the finished folder."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from dyt._core import version
from dyt.common.errors import NOT_CARRIED, UserError
from dyt.common.progress import say, stage
from dyt.common.workspace import DISTILLATION, Workspace
from dyt.edits.carried import layouts_in
from dyt.edits.replacement import make_dyt
from dyt.hub import origin
from dyt.hub.checkpoint import source_named
from dyt.hub.loaded_model import is_converted, load_converted
from dyt.hub.opening import UserData, calibration_batches, open_model
from dyt.hub.origin import Origin
from dyt.hub.updating import replace_norms
from dyt.hub.weights import fingerprint
from dyt.layer import DyT
from dyt.model.batches import Batch, few_examples, sent_to
from dyt.model.norms import find_norms
from dyt.model.selection import select
from dyt.tasks.augmenting import varied
from dyt.tasks.language import LanguageModelling
from dyt.tasks.quality import Quality, Reference
from dyt.tasks.task import Sample
from dyt.tasks.verdict import judge
from dyt.trained.distilling.distillation import Distiller, Step
from dyt.trained.fitting.calibration import Batches, Calibration, preview_fit
from dyt.trained.fitting.coverage import norms_to_replace
from dyt.trained.pipeline import fit_support, saving
from dyt.trained.pipeline.checkpoints import Checkpoints, deferred_interrupt
from dyt.trained.pipeline.generated_text import GeneratedText
from dyt.trained.pipeline.layer_times import time_both
from dyt.trained.pipeline.pretrained import Request
from dyt.trained.precision import running_in

# A stream of batches is seeded by --seed times this, plus the steps made so far.
_SEED_STRIDE = 2**33
# A language model writes its own text in this share of --minutes, or this much for each of --steps.
_WRITING_SHARE, _ROWS_A_STEP, _MAX_ROWS = 0.15, 1.5, 16_384
# The original, the student, its best weights, gradients, Adam's two moments, and 16-bit copies.
_COPIES_TO_DISTIL, _COPIES_TO_FIT = 7.5, 3
# The fitted model, and two checkpoints of four copies each while one replaces the other.
_COPIES_ON_DISK = 9
# After this much distilling, curves alone have caught up with a refit.
_LONG_MINUTES, _LONG_STEPS = 2, 150


def _check_int8(method: str, dtype: str) -> None:
    if method == "carrier":
        raise UserError(NOT_CARRIED)
    if dtype != "float32":
        raise UserError(f"--int8 cannot go with --dtype {dtype}; pass --dtype float32")


def _earlier_run(request: Request) -> Origin | None:
    """If the request names a converted folder, from which distilling goes on."""
    if not is_converted(source_named(request.model)):
        if request.original is not None:
            raise UserError(
                f"--original is for going on from a converted folder, and {request.model} is not "
                "one"
            )
        return None
    if request.keep or request.method != "auto":
        raise UserError(
            f"{request.model} is converted already, so --keep and --method cannot change it; "
            "convert its original"
        )
    return Origin(request.model, request.original)


class Conversion:
    def __init__(self, workspace: Workspace, request: Request) -> None:
        self._workspace, self._request = workspace, request
        request.data.require()
        self._earlier = earlier = _earlier_run(request)
        copies = _COPIES_TO_DISTIL if request.distils else _COPIES_TO_FIT
        open_original = functools.partial(open_model, source_named(request.model))
        self.subject = (earlier.open_original if earlier else open_original)(
            request.data, request.device, copies=copies
        )
        self.task, self.original = self.subject.task, self.subject.model
        self._inputs = UserData(self.task, request.data)
        self.dataset = self._inputs.dataset
        before = earlier.record if earlier else {}
        self._doubt = earlier.leakage_caveat(self._inputs) if earlier else None
        self._dtype = request.dtype or before.get("dtype", "float32")
        self.dtype: torch.dtype = getattr(torch, self._dtype)
        self._is_int8 = request.int8 or before.get("int8", False)
        if self._is_int8:
            _check_int8(before.get("method", request.method), self._dtype)
        self._steps_before = self._earlier.steps if self._earlier else 0
        self._seed = request.seed * _SEED_STRIDE + self._steps_before
        self._held_out = Reference(self.task, self.dataset.held_out)
        self._batches = calibration_batches(self.dataset, self._seed)
        self._example = fit_support.small_example(self._batches[0])
        self._all_norms = find_norms(self.original, sent_to(self.original, self._example))
        self._norms = norms_to_replace(self.original, self._all_norms, request.keep)
        wants_curves = self._earlier or self._is_int8 or request.method == "curve"
        method = "curve" if wants_curves else request.method
        self._preview = preview_fit(
            self.original, self._example, self._all_norms, self._norms, method
        )
        self.quality: dict[str, Quality] = {}
        self.history: list[dict[str, Any]] = []
        self.samples: list[Sample] = []
        self.timing: dict[str, Any] = {}
        self._claim()

    def _claim(self) -> None:
        request = self._request
        copies = (_COPIES_ON_DISK if request.distils else 1) + 2
        self._workspace.require_space(copies * saving.checkpoint_bytes(self.original))
        self._workspace.claim(
            {
                "dyt": version,
                "weights": self.subject.fingerprint,
                "start": self._earlier and fingerprint(self._earlier_model()),
                "data": self._inputs.digests,
                "prompts": list(self.task.processing.prompts),
                "dtype": self._dtype,
                "int8": self._is_int8,
                "keep": list(request.keep),
                **{key: getattr(request, key) for key in ("method", "minutes", "steps", "seed")},
            }
        )

    def run(self) -> dict[str, Any]:
        """Makes the output folder from the best model seen, and returns its conversion.json."""
        makers = {"plain_swap": self._plain_swap, "calibrated": self._calibrated}
        if self._earlier:
            say(f"{self.subject.title}: going on after {self._steps_before:,} steps")
            makers = {"earlier": self._earlier_model}
        else:
            count, device = len(self._norms), self.original.device
            say(f"{self.subject.title}: {count} norms to replace, on {device}")
        student = self._measure_all({name: make() for name, make in makers.items()})
        if self._is_int8 and layouts_in(student):
            raise UserError(NOT_CARRIED)
        steps = 0
        if self._request.distils:
            self._note(0, list(self.quality.values())[-1])
            fit_support.with_own_weights(student)
            steps = self._distil(student)
            self._note(steps, self._measure("distilled", student))

        # The plain swap may be closer in float32, but nothing has prepared it for rounding.
        names = [name for name in self.quality if not (self._is_int8 and name == "plain_swap")]
        saved = min(names, key=lambda name: self.quality[name].distance)
        if saved != list(self.quality)[-1]:
            del student  # Making the better one again takes less memory than keeping it.
            student = makers[saved]()
        self._judge(student, self.quality[saved])

        with stage("Timing, drawing and saving"):
            self.timing = time_both(
                self.original, student, few_examples(self._batches[0], torch.arange(1))
            )
            record = self._record(student, saved, steps)
            folder = self._workspace.result
            saving.save(folder, student, self.subject, record, self.verdict, self._batches)
        self._workspace.publish()
        return record

    def _measure_all(self, models: dict[str, nn.Module]) -> nn.Module:
        """Returns the last."""
        contexts = {m: functools.partial(running_in, m, self.dtype) for m in models.values()}
        with stage(f"Measuring ({', '.join(models).replace('_', ' ')})") as update:
            self.quality |= zip(models, self._held_out.compare_all(contexts, update), strict=True)
        return list(models.values())[-1]

    def _measure(self, name: str, model: nn.Module) -> Quality:
        self._measure_all({name: model})
        return self.quality[name]

    def _judge(self, student: nn.Module, quality: Quality) -> None:
        with stage("Running stress tests"), running_in(student, self.dtype):
            self.verdict = judge(
                student, quality, is_builtin=self.dataset.is_builtin, doubt=self._doubt
            )
            self.samples = self.task.samples(student)

    def _note(self, steps: int, quality: Quality) -> None:
        figures = quality.comparison.summary(quality.measure)
        point = {name: figures[name] for name in ("mean", "interval")}
        self.history.append({"steps": self._steps_before + steps, **point})

    def _earlier_model(self) -> nn.Module:
        model: nn.Module = load_converted(self._request.model, self.original.device)
        if type(model) is not type(self.original):
            raise UserError(
                f"{self._request.model} holds a {type(model).__name__}, and its original a "
                f"{type(self.original).__name__}; pass the right model with --original"
            )
        return model

    def _plain_swap(self) -> nn.Module:
        """The paper's layer with no fitting: alpha 0.5, and the norm's weight and bias."""
        model = fit_support.sharing_weights(self.original)
        replace_norms(model, {norm.name: make_dyt(norm, alpha=0.5) for norm in self._norms})
        return model

    @functools.cached_property
    def _generated_text(self) -> GeneratedText | None:
        if isinstance(self.task, LanguageModelling) and self.dataset.is_builtin:
            return GeneratedText(self._workspace, self.task, self._seed)
        return None

    @property
    def _may_refit(self) -> bool:
        """Whether curves may change the linear layers.

        What those learn from the built-in text's random words carries over less well than the
        original's weights do, once both are distilled. And in a post-norm model they magnify int8's
        rounding.
        """
        request = self._request
        is_long = (request.minutes or 0) >= _LONG_MINUTES or (request.steps or 0) >= _LONG_STEPS
        return not (
            is_long and (self._is_int8 or (self.dataset.is_builtin and not self._generated_text))
        )

    def _calibrated(self) -> nn.Module:
        if fitted := fit_support.load_fitted(self._workspace, self.original):
            return fitted
        request = self._request
        batches = self._batches
        rotates = self._is_int8 and self._preview.is_pre_norm
        if self._may_refit or self._preview.carries or rotates:
            batches = fit_support.fitted_batches(
                self.dataset, self._seed, self._preview, self._generated_text
            )
        model = fit_support.sharing_weights(self.original)
        with stage("Fitting each DyT") as update:
            calibration = Calibration(
                self.task,
                model,
                Batches(self._example, batches, self.dataset.validation),
                self.dtype if request.dtype else None,
                request.keep,
                progress=lambda n, of: update(n / of),
                memory=fit_support.Regressions(self._workspace),
            )
            # The plain swap is measured, and saved if it is the best, under its own name.
            method = request.method if self._preview.carries else "curve"
            calibration.run(
                "even" if self._is_int8 else method, may_swap=False, may_refit=self._may_refit
            )
        if self._request.distils:
            fit_support.save_fitted(self._workspace, model)
        return model

    def _distil(self, student: nn.Module) -> int:
        """Returns the number of steps."""
        minutes, steps = self._request.minutes, self._request.steps
        stream: Callable[[int], Iterator[Batch]] = self.dataset.stream
        if text := self._generated_text:
            if minutes:
                text.by_time("distil", 60 * minutes * _WRITING_SHARE)
                minutes *= 1 - _WRITING_SHARE
            elif steps:
                text.by_count("distil", min(math.ceil(_ROWS_A_STEP * steps), _MAX_ROWS))
            stream = text.stream

        with Distiller(
            student,
            self.original,
            self._batches[0],
            validation=self.dataset.validation,
            minutes=minutes,
            steps=steps,
            earlier_steps=self._steps_before,
            holds_down_outliers=self._is_int8,
            task=self.task,
        ) as work:
            checkpoints = Checkpoints(self._workspace, DISTILLATION, work, self.history)
            start = work.position
            if start.steps:
                say(f"Resuming after {start.steps} steps, {start.seconds:.0f} seconds into the run")
            batches = stream(seed := self._seed + start.steps + 1)
            with deferred_interrupt() as stop, stage("Distilling", start.done) as update:
                for step in work.run(varied(batches, seed) if self._is_int8 else batches):
                    if work.was_validated:
                        with running_in(student, self.dtype):
                            quality = self._held_out.compare(student)
                        self._note(step.steps, quality)
                    if stop.is_set():
                        checkpoints.save()
                        raise KeyboardInterrupt("interrupted; the same command resumes the run")
                    checkpoints.save_if_due()
                    update(step.done, f"step {step.steps}, loss {step.loss:.3f}")
                    self.after_step(student, step)
                checkpoints.save()
            return work.position.steps

    def after_step(self, student: nn.Module, step: Step) -> None:
        """For code that follows a run. The time that it takes is not counted."""

    def _record(self, student: nn.Module, saved: str, steps: int) -> dict[str, Any]:
        request = self._request
        ours, theirs = map(saving.checkpoint_bytes, (student, self.original))
        layers = {n: m for n, m in student.named_modules() if isinstance(m, DyT)}
        asked = select("keep", request.keep, self._all_norms, self.original)
        reasons = self._earlier.record.get("kept", {}) if self._earlier else {}
        reasons |= {norm.name: "you asked to keep it" for norm in asked}
        return {
            "version": origin.VERSION,
            **self.subject.origin,
            "weights": self.subject.fingerprint,
            "task": self.task.name,
            "data": request.data.description,
            "data_fingerprint": self._inputs.fingerprint,
            "versions": {"dyt": version}
            | {m.__name__: str(m.__version__) for m in (torch, transformers)},
            "device": str(self.original.device),
            "method": "carrier" if layouts_in(student) else "curve",
            "dtype": self._dtype,
            "int8": self._is_int8,
            "added_bytes": ours - theirs,
            "minutes": request.minutes,
            "steps": steps,
            "seed": request.seed,
            "replaced": {name: {"alpha": m.alpha.mean().item()} for name, m in layers.items()},
            "kept": {
                norm.name: reasons.get(norm.name) or norm.skip_reason or "it was not converted"
                for norm in self._all_norms
                if layers.keys().isdisjoint(norm.names)
            },
            "quality": {name: quality.as_json() for name, quality in self.quality.items()},
            "history": self.history,
            "earlier": self._earlier.runs if self._earlier else [],
            "saved": saved,
            **self.verdict.as_json(),
            # No two runs take the same time, and --steps promises the same bytes.
            "timing": self.timing if request.steps is None else None,
        }
